"""A finished run takes more tasks, a longer stage or another method, and a run starts from a PEFT adapter."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from stored import stack

import clagent
from clagent.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::clagent.ClagentWarning")
TABLE = "tasks", "steps", "success", "intervals", "measures", "random", "problems", "forgetting", "forward_transfer"


def weights(run, step):
    return save(stack(run, step))


def table(run):
    return {key: run.results[key] for key in TABLE}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def two(train):
    return train("method=baseline")


@pytest.mark.parametrize(
    "words",
    [
        ["method=olora", "warm_start={steps:1,tasks:[MiniSokoban]}"],
        ["method=rehearsal", "memory=replay"],
        ["method=routed"],
        ["method=gated"],
    ],
)
def test_two_tasks_and_a_third_are_a_run_on_all_three(train, tmp_path, words):
    first, whole = (train(*words, f"tasks=[Colours,MiniSokoban{more}]") for more in ("", ",MiniBandit"))
    before = contents(first.folder)
    extended = clagent.extend(first, ["tasks=[MiniBandit]"], tmp_path / "more")
    assert table(extended) == table(whole) and weights(extended, 6) == weights(whole, 6)
    assert contents(first.folder) == before and "branches" not in extended.results
    assert "MiniBandit" in repr(clagent.show_episodes(extended, "MiniBandit", step=0))
    assert clagent.evaluate(extended.folder / "checkpoints/global_step_2")["success"] == whole.results["success"][1]


def test_a_longer_last_stage_is_a_run_that_had_it(train, two, tmp_path):
    longer = clagent.extend(two, ["steps_per_task=4"], tmp_path / "longer")
    whole = train("method=baseline", "steps_per_task=[2,4]")
    assert table(longer) == table(whole) and weights(longer, 6) == weights(whole, 6)


def test_an_extension_is_extended_and_a_task_returns_for_another_length(two, tmp_path):
    once = clagent.extend(two, ["tasks=[Colours]", "steps_per_task=1"], tmp_path / "once")
    twice = clagent.extend(once, ["tasks=[Opposite]", "eval_tasks=[Hopeless]"], tmp_path / "twice")
    assert twice.results["tasks"] == ["Colours", "Animals", "Colours", "Opposite", "Hopeless"]
    assert twice.results["stage_ends"] == [2, 4, 5, 6] and twice.results["steps"] == [0, 2, 4, 5, 6]
    assert main(["report", str(twice.folder), "--out", str(tmp_path / "report")]) == 0


@pytest.mark.parametrize(
    ("old", "new", "term"),
    [("baseline", "rehearsal", "rehearsal"), ("olora", "ewc", "ewc"), ("inflora", "olora", "ortho")],
)
def test_another_method_takes_over_and_protects_the_past(train, tmp_path, old, new, term):
    first = train(f"method={old}")
    branch = clagent.extend(first, ["tasks=[Opposite]", f"method={new}"], tmp_path / "branch")
    assert branch.rows()[-1][f"cl/{term}_loss"] > 0
    assert [row[:2] for row in branch.results["success"][:3]] == first.results["success"]
    assert branch.results["branches"] == [{"step": 4, "settings": {"continual_learning.method.name": old}}]
    again = clagent.evaluate(branch.folder / "checkpoints/global_step_4", ["tasks=[Colours,Animals]"])
    assert again["success"] == first.results["success"][-1]


@pytest.mark.parametrize("method", ["routed", "projection", "isolated", "mix", "frozen"])
def test_a_branch_from_an_earlier_stage_keeps_the_rest_of_the_stream(two, tmp_path, method):
    branch = clagent.extend(two.folder / "checkpoints/global_step_2", [f"method={method}"], tmp_path / "branch")
    assert branch.finished and branch.results["tasks"] == two.results["tasks"]
    assert branch.rows()[:3] == two.rows()[:3] and branch.results["method"] == method


def test_what_cannot_be_done_is_refused_before_a_folder_is_made(train, two, tmp_path):
    isolated = train("method=isolated")
    for run, words, cause in (
        (two, [], "nothing to train"),
        (two, ["steps_per_task=4", "method=olora"], "only where a stage ends"),
        (two, ["tasks=[Opposite]", "steps_per_task={Animals:9}"], "is over"),
        (two, ["tasks=[Opposite]", "lora.rank=2"], "lora.rank"),
        (two, ["tasks=[Oposite]"], "Opposite"),
        (two, ["tasks=[Opposite]", "method=isolated"], "cannot tell the tasks so far apart"),
        (isolated, ["tasks=[Opposite]", "method=baseline"], "different adapters"),
    ):
        with pytest.raises(clagent.InputError, match=cause):
            clagent.extend(run, words, tmp_path / "new")
        assert not (tmp_path / "new").exists()


def test_a_new_task_is_not_tested_on_what_the_run_has_trained_on(train, tmp_path):
    rows = [f"question {n},{'ab'[n % 2]}" for n in range(60)]
    for name, lines in {"old": rows[:30], "new": rows[30:40], "new_test": rows[:15] + rows[40:]}.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["question,answer", *lines]))
    first = train(f"tasks=[{tmp_path / 'old.csv'}]", "es_manager.test.env_groups=100")
    new = f"custom_envs.New={{env_type:Table,env_config:{{path:{tmp_path}/new.csv,test_path:{tmp_path}/new_test.csv}}}}"
    extended = clagent.extend(first, ["tasks=[New]", new], tmp_path / "more")

    def asked(path, tag):
        episodes = map(json.loads, path.read_text().splitlines())
        return {episode["turns"][0]["observation"] for episode in episodes if tag in episode["task"]}

    tested = asked(extended.folder / "episodes/test_4.jsonl", "New")
    assert tested.isdisjoint(asked(first.folder / "episodes/train_2.jsonl", "old")) and 20 <= len(tested) < 35
    assert clagent.evaluate(extended)["problems"][1] == extended.results["problems"][1] == len(tested)


@pytest.mark.slow
def test_a_run_of_the_first_release_is_extended_from_the_command_line(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored"))
    done = cli("extend", "run", "tasks=[MiniBandit]", "steps_per_task=1", "--out", "more", "--json")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert [row[:2] for row in results["success"][:3]] == clagent.load_run("run").results["success"]
    assert results["steps"] == [0, 2, 4, 5] and Path("more/notebook.ipynb").exists()


def test_a_run_starts_from_a_peft_adapter_and_outlives_it(train, tmp_path):
    source = train("method=olora")
    adapter = shutil.copytree(source.folder / "checkpoints/global_step_4/actor", tmp_path / "adapter")
    run = train(f"warm_start.adapter_path={adapter}", "method=baseline")
    assert run.config.lora.rank == 8 and run.results["success"][0] == source.results["success"][-1]
    theirs, ours = (
        load_file(folder / "adapter_model.safetensors")
        for folder in (adapter, run.folder / "checkpoints/global_step_0/actor")
    )
    torch.testing.assert_close(ours, theirs)
    shutil.rmtree(adapter)
    assert clagent.evaluate(run)["success"] == run.results["success"][-1]
    assert clagent.extend(run, ["steps_per_task=3"], tmp_path / "more").results["warm_start"]
