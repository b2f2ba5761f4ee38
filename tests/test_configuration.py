"""What the command line makes of its input before any model loads."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from clagent.cli.main import main
from clagent.config.training import Config
from clagent.continual.schedule import stages
from clagent.envs.task import make_tasks
from clagent.runs.run import result_settings
from clagent.stream.plan import make_plan

BAD = {
    "sed=1": "Did you mean 'seed'",
    "lora.rnk=4": "Did you mean 'lora.rank'",
    "continual_learning.method.lambda_orto=1": "Did you mean 'continual_learning.method.lambda_ortho'",
    "tasks=[MiniBandt]": "Did you mean 'MiniBandit'",
    "eval_tasks=[MiniSokobn]": "Did you mean 'MiniSokoban'",
    "steps_per_task.MiniSokobn=3": "Did you mean 'MiniSokoban'",
    "method=olra": "Did you mean 'olora'",
    "memory=windw": "Did you mean 'window'",
    "quickstrat": "Did you mean 'quickstart'",
    "algorithm.adv_estimator=grop": "'grpo'",
    "missing.yaml": "missing.yaml",
    "seed=soon": "seed",
    "seed=true": "seed",
    "seed=1,2": "several values",
    "lora=3": "lora",
    "lora.rank=0": "lora.rank",
    "lora.rank=1.5": "lora.rank",
    "lambda_ortho=-1": "lambda_ortho",
    "lambda_ortho=nan": "lambda_ortho",
    "actor_rollout_ref.actor.optim.lr=inf": "optim.lr",
    "steps_per_task=0": "steps_per_task",
    "tasks=[]": "tasks",
    "task_order=011": "each task once",
    "task_order=abc": "task_order",
    "plugins=[missing.py]": "missing.py",
    "model_path=./no/such/model": "cannot be found",
    "model_path=.": "no config.json",
    "model_path=clagent-tests/no-such-model": "cannot be found",
    "tokenizer_path=./no/such/tokenizer": "tokenizer_path",
    "chat_template=missing.jinja": "missing.jinja",
    "seed=${nowhere}": "nowhere",
}
TASKS = ["MiniBandit", "MiniSokoban", "MiniFrozenLake"]


@pytest.fixture
def model(tmp_path_factory, tmp_path, monkeypatch):
    """An override naming a folder that passes for a model until it is loaded. Also enters an empty folder."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    return f"model_path={folder}"


@pytest.fixture
def dry_run(model, capsys):
    def run(*words):
        assert main(["run", *words, model, "--dry-run", "--json"]) == 0
        return Config(**json.loads(capsys.readouterr().out))

    return run


def command(word, model):
    return ["run", model, word] if "=" in word else ["run", word, model]


def in_new_process(code, *words):
    done = subprocess.run([sys.executable, "-P", "-c", code, *words], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize("word", BAD)
def test_bad_input_names_its_cause_and_leaves_nothing(word, model, capsys, tmp_path):
    assert main(command(word, model)) == 2
    out, error = capsys.readouterr()
    assert BAD[word] in error and "Traceback" not in error and not out
    assert not list(tmp_path.iterdir())


def test_bad_input_is_refused_before_torch_is_imported(model):
    code = "import json, sys; from clagent.cli.main import main; "
    code += "print({main(words) for words in json.loads(sys.argv[1])}, 'torch' in sys.modules)"
    assert in_new_process(code, json.dumps([command(word, model) for word in BAD])) == "{2} False"


def test_help_and_the_environments_import_no_torch():
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    code += "import clagent.envs; clagent.make_env('MiniSokoban'); from clagent.cli.main import main; main(['--help'])"
    assert in_new_process(code) == "False"


def test_a_model_that_the_hub_lacks_is_bad_input(cli, tmp_path):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(401)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        env = {"HF_HUB_OFFLINE": None, "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "*"}
        env |= {"HF_HOME": tmp_path / "cache", "HF_TOKEN": None, "no_proxy": "*"}
        done = cli("run", "model_path=nobody/nothing", "--out", tmp_path / "run", env=env)
        hub.shutdown()
    assert done.returncode == 2 and "nobody/nothing cannot be found" in done.stderr and "Traceback" not in done.stderr
    assert "/nobody/nothing/resolve/main/config.json" in asked and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("results.json", '{"format": 1, "status": "complete"}', "holds another run"),
        ("config.yaml", "mine", "overwrite"),
    ],
)
def test_an_occupied_folder_is_refused_and_untouched(model, capsys, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    assert main(["run", model, "--out", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_only_a_run_folder_can_be_resumed(capsys, tmp_path):
    assert main(["resume", str(tmp_path)]) == 2
    assert "not a run folder" in capsys.readouterr().err


@pytest.mark.parametrize("order", ["012", "021", "210"])
@pytest.mark.parametrize("spelling", ["bare", "quoted", "yaml", "quoted yaml", "variable"])
def test_task_order_means_the_same_however_it_is_given(dry_run, monkeypatch, tmp_path, spelling, order):
    typed = f"'{order}'" if "quoted" in spelling else order
    section = f"continual_learning:\n  task_order: {typed}\n" * ("yaml" in spelling)
    (tmp_path / "mine.yaml").write_text(f"tasks: {TASKS}\n{section}")
    if spelling == "variable":
        monkeypatch.setenv("TASK_ORDER", order)
    config = dry_run("mine.yaml", *[f"task_order={typed}"] * (spelling in ("bare", "quoted")))
    assert [stage.task for stage in stages(config)] == [TASKS[int(place)] for place in order]


def test_a_printed_configuration_reads_back_the_same(dry_run, model, capsys, tmp_path):
    assert main(["run", model, "task_order=021", "--dry-run"]) == 0
    (tmp_path / "printed.yaml").write_text(text := capsys.readouterr().out)
    assert yaml.safe_load(text)["continual_learning"]["task_order"] == "021"
    assert dry_run("printed.yaml") == dry_run("task_order=021")


def test_settings_ini_sets_defaults_and_the_command_line_overrides_them(dry_run, tmp_path, monkeypatch):
    (tmp_path / "settings.ini").write_text("[clagent]\nruns_dir = mine\nthreads = 3\ndevice = cpu\n")
    system = dry_run().system
    assert (system.runs_dir, system.threads, system.device) == ("mine", 3, "cpu")
    system = dry_run("system.threads=1", "system.runs_dir=other").system
    assert (system.runs_dir, system.threads, system.device) == ("other", 1, "cpu")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir("below")
    assert dry_run().system.runs_dir == str(tmp_path / "mine")


FULL_SIZE = {
    "lora.rank": 64,
    "lora.alpha": 64,
    "lora.target_modules": "all-linear",
    "trainer.test_freq": 10,
    "trainer.val_before_train": True,
    "agent_proxy.enable_think": True,
    "es_manager.train.env_groups": 8,
    "es_manager.train.group_size": 16,
    "es_manager.val.env_groups": 32,
    "es_manager.val.group_size": 16,
    "experience_replay.max_examples_in_prompt": 3,
}


def test_the_replay_preset_has_the_buffer_of_cl_agent(dry_run):
    wanted = {"buffer_size": 20, "val_frequency": 5, "example_selection": "random", "refresh": False}
    assert wanted.items() <= dry_run("experience_replay").experience_replay.model_dump().items()


@pytest.mark.parametrize(
    ("preset", "method", "ends"),
    [
        ("continual_learning", {"name": "baseline"}, [100, 200, 300]),
        ("continual_learning_olora", {"name": "olora", "lambda_ortho": 0.5, "lambda_l2": 0}, [100, 200, 300]),
        ("experience_replay", {"name": "replay"}, [10]),
        ("mix_training", {"name": "mix"}, [100, 200, 300]),
    ],
)
def test_a_full_size_preset_has_the_defaults_of_cl_agent(dry_run, preset, method, ends):
    plan = make_plan(config := dry_run(preset), ask_hub=False)
    assert FULL_SIZE.items() <= result_settings(config).items() and method.items() <= plan.method.config.items()
    assert (config.trainer.save_freq, config.trainer.logger) == (100, ["console"])
    assert [stage.steps[-1] for stage in plan.stages] == ends


def test_the_grid_games_have_five_turns_of_two_actions(dry_run):
    for task in list(make_tasks(dry_run("continual_learning")).values())[1:]:
        env = task.make()
        env.reset(0)
        assert (task.budget(env), task.per_turn) == ((10, 5), 2)


@pytest.mark.parametrize(
    ("preset", "variable", "key", "value"),
    [
        ("continual_learning", "TASK_ORDER=210", "continual_learning.task_order", "210"),
        ("continual_learning_olora", "LAMBDA_ORTHO=0.3", "continual_learning.method.lambda_ortho", 0.3),
        ("continual_learning_olora", "LAMBDA_L2=1e-2", "continual_learning.method.lambda_l2", 0.01),
        ("experience_replay", "ENV_TAG=CoordSokoban", "tasks", ["CoordSokoban"]),
        ("experience_replay", "BUFFER_SIZE=7", "experience_replay.buffer_size", 7),
        ("mix_training", "TOTAL_STEPS=30", "trainer.total_training_steps", 30),
        ("continual_learning", "TOTAL_STEPS=30", "continual_learning.steps_per_task", None),
        ("mix_training", "TEST_FREQ=3", "trainer.test_freq", 3),
    ],
)
def test_a_full_size_preset_honours_a_variable(dry_run, monkeypatch, preset, variable, key, value):
    monkeypatch.setenv(*variable.split("="))
    assert result_settings(dry_run(preset))[key] == value


def test_the_command_line_overrides_a_variable(dry_run, monkeypatch):
    monkeypatch.setenv("TEST_FREQ", "7")
    assert (dry_run().trainer.test_freq, dry_run("test_freq=9").trainer.test_freq) == (7, 9)
