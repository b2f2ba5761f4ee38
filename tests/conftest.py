import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")  # read on import, so before any test file is collected

ROOT = Path(__file__).resolve().parents[1]
CLAGENT = [sys.executable, "-P", "-c", "import sys; from clagent.cli.main import main; sys.exit(main())"]
VARIABLES = "TASK_ORDER", "LAMBDA_ORTHO", "LAMBDA_L2", "LORA_RANK", "TEST_FREQ", "SAVE_FREQ", "TOTAL_STEPS"
VARIABLES += "ENV_TAG", "RESUME_CHECKPOINT", "BUFFER_SIZE", "WANDB_MODE", "WANDB_PROJECT"
VARIABLES += "VAL_FREQ", "MAX_EXAMPLES", "EXAMPLE_SELECTION"


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Tests see this checkout's code, but not its settings.ini, the user's variables or the model hub."""
    with pytest.MonkeyPatch.context() as patch:
        for name in VARIABLES:
            patch.delenv(name, raising=False)
        if folder := os.environ.get("CLAGENT_TEST_DATA"):
            patch.setenv("CLAGENT_TEST_DATA", str(Path(folder).absolute()))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        home = tmp_path_factory.mktemp("cwd")
        (home.parent / "settings.ini").write_text("[clagent]\n")  # ends the search, wherever pytest's folders are
        patch.chdir(home)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The `model_path` of a tiny model whose tokenizer knows the Mini games' words."""
    from clagent import make_env
    from clagent.policy.testing import save_tiny_model

    texts = []
    for tag in "MiniBandit", "MiniSokoban", "MiniFrozenLake":
        env = make_env(tag)
        for seed in range(40):
            texts += [env.reset(seed)[0], env.instruction, *env.actions()]
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), texts)


@pytest.fixture(scope="session")
def minilm():
    """The folder of the real embedder. It is the one thing that the tests download, in a process that may."""
    from huggingface_hub import try_to_load_from_cache

    from clagent.config.agents import MINILM
    from clagent.core.embedding import loading_options

    if not loading_options(MINILM)["local_files_only"]:
        code = f"from clagent.core.embedding import embed; embed({MINILM!r}, ['-'])"
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)
    return Path(try_to_load_from_cache(MINILM, "modules.json")).parent


@pytest.fixture(scope="session")
def cli():
    """Runs `clagent *words` in a new process. `env` adds variables, or removes those that it sets to None."""

    def run(*words, cwd=None, env=None, input=""):
        variables = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
        options = {"cwd": cwd, "env": variables, "input": input, "capture_output": True, "encoding": "utf-8"}
        return subprocess.run([*CLAGENT, *map(str, words)], timeout=600, **options)

    run.command = CLAGENT
    return run


@pytest.fixture(scope="session")
def data(isolated):
    """The folder of public test data."""
    folder = os.environ.get("CLAGENT_TEST_DATA")
    if not folder:
        pytest.skip("set CLAGENT_TEST_DATA to the folder of test data")
    return Path(folder)


@pytest.fixture(scope="session")
def small(tiny, minilm):
    """Overrides for a run of a few seconds, whatever the presets are tuned to."""
    sizes = {"train": (4, 4), "val": (2, 1), "test": (4, 1)}
    return [
        f"model_path={tiny}",
        *(f"es_manager.{split}={{env_groups:{n},group_size:{size}}}" for split, (n, size) in sizes.items()),
        "agent_proxy={reply_mode:choice,turn_notes:false}",
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.actor.optim.lr=0.01",
        "actor_rollout_ref.rollout={kv_cache_mb:16,val_kwargs:{temperature:0}}",
        "lora={rank:4,alpha:8}",
        "steps_per_task=2",
        "system.device=cpu",
    ]


@pytest.fixture(scope="session")
def blank(tmp_path_factory):
    """A preset that leaves every setting at its default."""
    path = tmp_path_factory.mktemp("preset") / "blank.yaml"
    path.write_text("{}")
    return path


@pytest.fixture(scope="module")
def toys():
    """The file of the toy plug-in, whose tasks and method are registered until this test file ends."""
    from clagent.continual.base import METHODS
    from clagent.envs.registry import ENVS

    path = ROOT / "tests" / "toys.py"
    ENVS.names(), METHODS.names()  # the built-in entries register on first use
    with mock.patch.dict(ENVS._entries), mock.patch.dict(METHODS._entries):
        runpy.run_path(str(path))
        yield path


@pytest.fixture(scope="module")
def train(blank, small, toys, tmp_path_factory):
    """`clagent.train` on two toy tasks, with `small` and further overrides. It draws no figures, which are slow."""
    import clagent

    def run(*overrides, out=None):
        words = [*small, "tasks=[Colours,Animals]", "trainer.logger=[]", *overrides]
        return clagent.train(blank, words, out or tmp_path_factory.mktemp("run"))

    with mock.patch.object(clagent.Run, "plot"):
        yield run
