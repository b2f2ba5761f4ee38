import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]
CLAGENT = [sys.executable, "-P", "-c", "import sys; from clagent.runs.cli import main; sys.exit(main())"]
VARIABLES = "TASK_ORDER", "LAMBDA_ORTHO", "LAMBDA_L2", "LORA_RANK", "TEST_FREQ", "SAVE_FREQ", "TOTAL_STEPS"


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Tests see this checkout's code, but not its settings.ini, the user's variables or the model hub."""
    with pytest.MonkeyPatch.context() as patch:
        for name in VARIABLES:
            patch.delenv(name, raising=False)
        if folder := os.environ.get("CLAGENT_TEST_DATA"):
            patch.setenv("CLAGENT_TEST_DATA", str(Path(folder).absolute()))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("HF_HUB_OFFLINE", "1")
        home = tmp_path_factory.mktemp("cwd")
        (home.parent / "settings.ini").write_text("[clagent]\n")  # ends the search, wherever pytest's folders are
        patch.chdir(home)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The `model_path` of a tiny model whose tokenizer knows the Mini games' words."""
    from clagent import make_env
    from clagent.policy.tiny import save_tiny_model

    texts = []
    for tag in "MiniBandit", "MiniSokoban", "MiniFrozenLake":
        env = make_env(tag)
        for seed in range(40):
            texts += [env.reset(seed)[0], env.instruction, *env.actions()]
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), texts)


@pytest.fixture(scope="session")
def cli():
    """Runs `clagent *words` in a new process. `env` adds variables, or removes those that it sets to None."""

    def run(*words, cwd=None, env=None, input=""):
        variables = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
        options = {"cwd": cwd, "env": variables, "input": input, "capture_output": True, "encoding": "utf-8"}
        return subprocess.run([*CLAGENT, *map(str, words)], timeout=600, **options)

    return run


@pytest.fixture(scope="session")
def data(isolated):
    """The folder of public test data."""
    folder = os.environ.get("CLAGENT_TEST_DATA")
    if not folder:
        pytest.skip("set CLAGENT_TEST_DATA to the folder of test data")
    return Path(folder)
