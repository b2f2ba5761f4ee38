"""Every environment through the rollout, the presets and the command line."""

import json
import re
import sys
import threading
import warnings
from pathlib import Path

import pytest

import clagent
from clagent.cli.main import main
from clagent.config.load import load_config
from clagent.core.records import Sample
from clagent.envs.registry import ENVS
from clagent.envs.task import make_tasks
from clagent.policy.chat import Chat
from clagent.policy.testing import tiny_tokenizer
from clagent.rl.player import ModelPlayer
from clagent.rl.rollout import rollout

PRESETS = {
    "_1_bandit": ["Bandit", "BanditTest"],
    "_2_sokoban": ["CoordSokoban"],
    "_3_frozen_lake": ["CoordFrozenLake"],
    "_4_countdown": ["Countdown"],
    "_5_metamathqa": ["MetaMathQA"],
    "_6_webshop": ["WebShop"],
    "_7_lean": ["Lean"],
    "_8_sudoku": ["SimpleSudoku"],
}
EIGHT = [tags[0] for tags in PRESETS.values()]
SMALL = [
    "lora.rank=2",
    "es_manager={train:{env_groups:1,group_size:2},val:{env_groups:1,group_size:1},test:{env_groups:1,group_size:1}}",
    "actor_rollout_ref.rollout.response_length=2",
    "trainer={test_freq:0,val_before_train:false,logger:[]}",
]
BUILT_IN = [tag for tag in ENVS.names() if tag not in ("MetamathQA", "Sudoku9x9")]  # which are other spellings


def marked(names):
    marks = {"Lean": pytest.mark.lean, "_7_lean": pytest.mark.lean, "ReasoningGym": pytest.mark.reasoning_gym}
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing them would take longer than the runs."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    sums = [{"query": f"What is {n} + {n}?", "response": f"Double it. The answer is: {2 * n}"} for n in range(40)]
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    (folder / "a.csv").write_text("text,label\n" + "".join(f"{n},{['even', 'odd'][n % 2]}\n" for n in range(40)))
    signs = [{"question": str(n), "label": "low" if n < 0 else "high"} for n in range(-20, 20)]
    (folder / "b.jsonl").write_text("\n".join(map(json.dumps, signs)))
    return folder


@pytest.fixture(scope="module")
def needed(files):
    """The settings without which a tag cannot be made here."""
    sums = {"path": str(files / "sums.jsonl")}
    others = {"Gymnasium": {"id": "Blackjack-v1"}, "ReasoningGym": {"name": "leg_counting"}}
    return others | {"MetaMathQA": sums, "Table": {"path": str(files / "a.csv")}}


def overrides(settings):
    return [
        f"custom_envs.{tag}.env_config.{key}={value}"
        for tag, values in settings.items()
        for key, value in values.items()
    ]


def assert_trained(run, tags, steps):
    results = run.results
    assert (results["status"], results["tasks"], results["steps"]) == ("complete", tags, steps)
    assert [len(row) for row in results["success"]] == [len(tags)] * len(steps)
    assert list(run.metrics["train/overflow"].dropna()) == [0] * steps[-1]
    assert not [warning for warning in results["warnings"] if "Landlock" not in warning]
    assert (run.folder / "checkpoints" / f"global_step_{steps[-1]}" / "actor").is_dir()


@pytest.mark.parametrize("preset", marked(PRESETS))
def test_a_preset_trains(preset, tiny, needed, tmp_path):
    words = [f"model_path={tiny}", "total_training_steps=2", *SMALL, *overrides(needed)]
    assert_trained(clagent.train(preset, words, tmp_path / "run"), PRESETS[preset], [0, 2])


@pytest.mark.parametrize(
    "tags",
    [pytest.param([tag for tag in EIGHT if tag != "Lean"], id="seven"), pytest.param(EIGHT, marks=pytest.mark.lean)],
)
def test_one_stream_through_the_environments(tags, tiny, needed, tmp_path):
    words = [f"model_path={tiny}", f"tasks=[{','.join(tags)}]", "steps_per_task=1", "agent_proxy.max_turn=1"]
    with pytest.warns(clagent.ClagentWarning, match="actions to win"):
        run = clagent.train("continual_learning_olora", [*words, *SMALL, *overrides(needed)], tmp_path / "run")
    assert (run.results["status"], run.results["tasks"]) == ("complete", tags)
    assert list(run.metrics["task"].dropna()) == tags
    assert [len(row) for row in run.results["success"]] == [len(tags)] * (len(tags) + 1)


def test_the_continual_presets_differ_only_in_their_method():
    plain = load_config("continual_learning")
    assert (plain.ppo_mini_batch_size, plain.actor_rollout_ref.rollout.rollout_filter_ratio) == (16, 0.25)
    assert load_config("continual_learning", ["method=olora"]) == load_config("continual_learning_olora") != plain
    assert load_config("continual_learning_olora", ["method=baseline"]) == plain


def test_tables_are_a_stream(tiny, files, tmp_path, monkeypatch):
    monkeypatch.chdir(files)
    words = [f"model_path={tiny}", "tasks=[a.csv,b.jsonl]", "steps_per_task=1", *SMALL]
    run = clagent.train("quickstart", words, tmp_path / "run")
    assert_trained(run, ["a.csv", "b.jsonl"], [0, 1, 2])
    assert all(0.2 < chance < 0.8 for chance in run.results["random"])


def test_a_run_records_the_warning_of_a_file_that_was_read_before(tiny, tmp_path):
    path = tmp_path / "numbers.csv"
    path.write_text("nums,target\n1 1,99\n" + "".join(f"1 {n},{n + 1}\n" for n in range(1, 40)))
    words = [f"model_path={tiny}", "total_training_steps=1", *SMALL, *overrides({"Countdown": {"path": path}})]
    with pytest.warns(clagent.ClagentWarning, match="Left out 1 of 40"):
        run = clagent.train("_4_countdown", words, tmp_path / "run")
    assert ["Left out 1 of 40" in warning for warning in run.results["warnings"]] == [True]


class Solver:
    """Plays through `ModelPlayer`, as a sampler that writes what `solve()` gives."""

    def __init__(self, config, free):
        self.chat, self.free = Chat(tiny_tokenizer()), free
        self.player = ModelPlayer(self, self.chat, config, free, temperature=1.0)

    def __call__(self, games):
        self.games = games
        return self.player(games)

    def sample(self, requests):
        samples = []
        for game, request in zip(self.games, requests, strict=True):  # an overflow would leave a request out
            answer = " || ".join(game.env.solve()[: game.task.per_turn])
            if self.free:
                tokens = self.chat.encode(f"Easy.</think><answer>{answer}</answer>")
            else:
                tokens = (*self.chat.encode(answer), self.chat.end)
            assert len(tokens) <= request.max_tokens
            samples.append(Sample(request.prompt, tokens, (0.0,) * len(tokens), (None,) * len(tokens)))
        return samples


@pytest.mark.parametrize("tag", marked(tag for tag in BUILT_IN if tag != "Gymnasium"))
def test_the_solver_wins_through_the_rollout(tag, needed):
    preset = next((name for name, tags in PRESETS.items() if tag in tags), "_8_sudoku" if "Sudoku" in tag else "base")
    settings = overrides(needed | {"CoordFrozenLake": {"slippery": False}})
    config = load_config(preset, [f"tasks=[{tag}]", *settings])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(actions to win|too few)")
        task = make_tasks(config)[tag]
    problems = task.problems("test", 2 if "Sudoku" in tag else 8)
    for free in [True, False] if task.has_choices else [True]:
        episodes = rollout(Solver(config, free), task, problems, 1, seed=0, format_penalty=-0.1)
        assert [episode.success for episode in episodes] == [True] * len(problems) != []
        assert all(turn.valid for episode in episodes for turn in episode.turns)


@pytest.mark.parametrize("tag", marked(BUILT_IN))
def test_a_built_in_tag_keeps_the_contract(tag, needed):
    assert clagent.check_env(tag, **needed.get(tag, {})) is None


PLUGIN = """
from dataclasses import dataclass
from typing import Dict, Optional, Tuple

from clagent import Env, register_env


@dataclass
class MyEnvConfig:
    word: str = "echo"


@register_env("MyEnv")
class MyEnv(Env):
    "Repeat a word."

    def __init__(self, config: MyEnvConfig):
        super().__init__(config)

    def reset(self, seed: Optional[int] = None) -> Tuple[str, Dict]:
        return f"Say {self.config.word}, caller {seed}.", {}

    def step(self, action: str) -> Tuple[str, float, bool, Dict]:
        won = action == self.config.word
        return "Heard.", float(won), True, {"success": won}
"""
YAML = """
defaults: [base]
plugins: [my_env.py]
tasks: [Parrot]
custom_envs:
  Parrot:
    env_type: MyEnv
    env_instruction: Do as you are told.
    env_config: {word: biscuit}
"""


def test_a_users_environment_trains_from_their_yaml(cli, tiny, tmp_path):
    (tmp_path / "my_env.py").write_text(PLUGIN)
    (tmp_path / "mine.yaml").write_text(YAML)
    words = f"model_path={tiny}", "total_training_steps=2", *SMALL
    done = cli("run", "mine.yaml", *words, "--out", "run", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert (results["status"], results["tasks"], results["steps"]) == ("complete", ["Parrot"], [0, 2])
    assert not results["warnings"]
    assert all("Say biscuit" in file.read_text() for file in (tmp_path / "run" / "episodes").iterdir())
    played = cli("play", "MyEnv", "plugins=[my_env.py]", "word=tea", cwd=tmp_path, input="tea\n")
    assert played.stdout.endswith("Won. Total reward: 1\n")


def test_the_manuals_environment_is_listed_and_keeps_the_contract(cli, tmp_path):
    page = Path(__file__).parents[1] / "nbs" / "manual" / "own-environments.md"
    source = re.search(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)[1]
    (tmp_path / "parity.py").write_text(f"{source}\nimport clagent\nclagent.check_env(Parity)\n")
    done = cli("envs", "plugins=[parity.py]", "--json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    rows = {row["tag"]: row for row in json.loads(done.stdout)}
    assert {*EIGHT, "Parity"} <= rows.keys() and rows["Parity"]["settings"] == "up_to=1000"
    assert rows["Sudoku"]["description"] != rows["Sudoku4x4"]["description"]


def test_play_takes_settings_and_piped_actions(cli):
    done = cli("play", "Sudoku", "puzzle=1234341221434320", input="what\n4,4,1\n")
    assert done.returncode == 0 and "(not a valid action)" in done.stdout
    assert done.stdout.endswith("Won. Total reward: 2\n")


def test_tasks_shows_a_table_as_it_is_read(cli, tmp_path):
    (tmp_path / "quiz.csv").write_text("My quiz\r\n Question ;ANSWER\r\n\r\nBond?;007\r\nSödium?;NA\r\n", "utf-16")
    rows = json.loads(cli("tasks", tmp_path / "quiz.csv", "--json").stdout)
    assert rows == [{"question": "Bond?", "answer": "007"}, {"question": "Södium?", "answer": "NA"}]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("envs side=4", "Only plugins"),
        ("play Sudokoo", "Did you mean 'Sudoku'?"),
        ("play Sudoku side=5", "side is 4 or 9"),
        ("play Lean lean=./nowhere", "Lean was not found"),
        ("tasks missing.csv --json", "missing.csv does not exist"),
        ("tasks a.csv --answer gold --json", "a.csv has no answer column"),
    ],
)
def test_bad_input_is_named(files, words, cause, monkeypatch, capsys):
    monkeypatch.chdir(files)
    assert main(words.split()) == 2
    out, err = capsys.readouterr()
    assert not out and cause in err


@pytest.mark.lean
def test_lean_warns_where_it_has_no_sandbox(monkeypatch):
    monkeypatch.setattr("clagent.envs.lean.env.landlock_version", lambda: 0)
    with pytest.warns(clagent.ClagentWarning, match="no sandbox"):
        clagent.make_env("Lean")


@pytest.mark.skipif(sys.platform == "win32", reason="needs an interval timer")
def test_check_env_names_a_step_that_never_returns(monkeypatch):
    env = clagent.make_env("MiniBandit")
    monkeypatch.setattr(type(env), "step", lambda self, action: threading.Event().wait(60))
    monkeypatch.setattr("clagent.envs.check.main._SECONDS", 0.2)
    with pytest.raises(clagent.InputError, match=r"did not return within 0\.2 seconds"):
        clagent.check_env(env)
