"""No test question, and no twin of one, is drawn for training."""

import pytest

import clagent
from clagent.config.training import Config
from clagent.envs.base import split_by_key
from clagent.envs.task import make_tasks
from clagent.runs.folder import create_run
from clagent.stream.kind import StreamRun
from clagent.stream.load import stored_plan


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, questions):
    with open(name, "w") as file:
        file.write("question,answer\n" + "".join(f"{question},So #### 1\n" for question in questions))


def items(numbers, form="Is item {} ok?"):
    return [form.format(n) for n in numbers]


def numbers(task, seeds):
    "The items that the problems of `seeds` ask about."
    env = task.make()
    return {int(word) for seed in seeds for word in env.reset(seed)[0].split() if word.isdigit()}


def drawn(task):
    return numbers(task, task.draw(0, 2000))


def held_out(task):
    return numbers(task, task.problems("val", 999) + task.problems("test", 999))


@pytest.mark.parametrize("kind", ["Table", "MetaMathQA", "SearchQA"])
def test_another_tasks_test_file_is_not_trained_on(kind):
    write("a.csv", items(range(100), "is ITEM {} ok"))
    write("b.csv", items(range(200, 220)))
    write("b_test.csv", items(range(30)))
    with open("notes.csv", "w") as file:
        file.write("text\nSome words to search.")
    searching = {"documents": "notes.csv"} if kind == "SearchQA" else {}
    custom = {
        "A": {"env_type": kind, "env_config": {"path": "a.csv", **searching}},
        "B": {"env_type": "b.csv", "env_config": {"test_path": "b_test.csv"}},
    }
    alone = make_tasks(Config(tasks=["A"], custom_envs=custom))["A"]
    beside = make_tasks(Config(tasks=["A"], eval_tasks=["B"], custom_envs=custom))["A"]
    assert drawn(beside) == drawn(alone) - set(range(30)) != drawn(alone)
    assert beside.problems("test", 50) == alone.problems("test", 50)


@pytest.mark.parametrize("kind", ["Table", "MetaMathQA"])
def test_twins_are_not_trained_on_and_the_tests_stay(kind):
    questions = items(range(100)) + items(range(100), "Is item {} ok")
    write("a.csv", questions)
    task = make_tasks(Config(tasks=["A"], custom_envs={"A": {"env_type": kind, "env_config": {"path": "a.csv"}}}))["A"]
    assert drawn(task) == set(range(100)) - held_out(task) and len(drawn(task)) > 25
    hashed = [seed for seed, question in enumerate(questions) if split_by_key(question.lower()) == "test"]
    assert sorted(task.problems("test", 999)) == hashed


def test_a_passage_does_not_move_a_question_to_another_split():
    with open("a.csv", "w") as file:
        file.write("passage,question,answer\n" + "".join(f"Story {n},who is {n},x\n" for n in range(100)))
    env = clagent.make_env("a.csv")
    assert [env.split(n) for n in range(100)] == [split_by_key(f"who is {n}") for n in range(100)]


def test_one_question_about_many_passages_is_split_by_passage():
    with open("a.csv", "w") as file:
        file.write("prompt,input,output\n" + "".join(f"Translate,word {n},mot {n}\n" for n in range(50)))
    assert {clagent.make_env("a.csv").split(n) for n in range(50)} == {"train", "val", "test"}


@pytest.mark.parametrize(
    ("questions", "settings"),
    [(["x"], "{}"), (["x", "y"], "{}"), (["x", "X?", "x!", "y"], "{}"), (["x"], "{test_path: test.csv}")],
)
def test_a_table_too_small_to_split_is_refused(tmp_path, questions, settings):
    write("a.csv", questions)
    write("test.csv", items(range(9)))
    overrides = ["tasks=[A]", f"custom_envs.A={{env_type: a.csv, env_config: {settings}}}", "model_path=."]
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(clagent.InputError, match="A has too few distinct questions"):
        clagent.train("text_stream", overrides, "run")
    assert not (tmp_path / "run").exists()


def test_a_task_that_is_added_later_is_not_scored_on_what_was_trained_on(tmp_path):
    write("a.csv", items(range(100)))
    write("later.csv", items(range(200), "is item {} ok"))
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    stored = Config(tasks=["a.csv"], model_path=str(model))
    later = stored_plan(create_run(StreamRun(stored), "run"), {"tasks": ["later.csv"]})[0].tasks["later.csv"]
    whole = make_tasks(Config(tasks=["later.csv"]))["later.csv"]
    assert held_out(later) == held_out(whole) - drawn(make_tasks(stored)["a.csv"]) != held_out(whole)
