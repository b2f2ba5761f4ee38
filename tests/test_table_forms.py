"""Public data sets in the forms that they come in: what the model is shown, and what counts as right."""

import json

import pandas as pd
import pytest

from clagent import check_env, make_env
from clagent.core.errors import ClagentWarning, InputError
from clagent.envs.qa.passages import plain_questions
from clagent.envs.qa.questions import read_tasks
from clagent.files.tables import read_table


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


ASK, PETS = "Which one barks?", ["owl", "dog"]
LETTERED = f"{ASK}\nA. owl\nB. dog"
STORY = "Rex barks all night."
READ = f"Context: {STORY}\n{ASK}"
ROWS = {
    "verl": (
        {
            "prompt": [user("Add 2 and 3. Think first.")],
            "reward_model": {"style": "rule", "ground_truth": "5"},
            "extra_info": {"question": "Add 2 and 3.", "answer": "2 and 3 make five"},
        },
        "Add 2 and 3. Think first.",
        "5",
    ),
    "search_r1": ({"question": ASK, "golden_answers": ["dog"], "prompt": [user(f"Search. {ASK}")]}, ASK, "dog"),
    "search_r1_bare": ({"prompt": [user(ASK)], "reward_model": {"ground_truth": {"target": ["dog"]}}}, ASK, "dog"),
    "messages": (
        {"messages": [{"role": "system", "content": "Hi."}, user(ASK), assistant("dog")]},
        f"Hi.\n{ASK}",
        "dog",
    ),
    "dialogue": (
        {"prompt": "Hi", "messages": [user("Hi"), assistant("Yes?"), user(ASK), assistant("dog")]},
        f"User: Hi\nAssistant: Yes?\nUser: {ASK}",
        "dog",
    ),
    "graded_chat": ({"messages": [user(ASK), assistant("Surely the dog")], "answer": "dog"}, ASK, "dog"),
    "sharegpt": ({"conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": "dog"}]}, ASK, "dog"),
    "trl": ({"prompt": [user(ASK)], "completion": [assistant("dog")]}, ASK, "dog"),
    "arc": (
        {
            "question": {"stem": ASK, "choices": [{"label": "A", "text": "owl"}, {"label": "B", "text": "dog"}]},
            "answerKey": "B",
        },
        LETTERED,
        "B",
    ),
    "arc_hub": ({"question": ASK, "choices": {"text": PETS, "label": ["A", "B"]}, "answerKey": "B"}, LETTERED, "B"),
    "openbookqa": (
        {"question_stem": ASK, "choices": {"text": PETS, "label": ["A", "B"]}, "answerKey": "B"},
        LETTERED,
        "B",
    ),
    "mmlu_hub": ({"question": ASK, "subject": "pets", "choices": PETS, "answer": 1}, f"{ASK}\n0. owl\n1. dog", "1"),
    "medqa": ({"question": ASK, "answer": "dog", "options": {"A": "owl", "B": "dog"}}, f"{ASK}\n- owl\n- dog", "dog"),
    "aqua": ({"question": ASK, "options": ["A)owl", "B)dog"], "rationale": STORY, "correct": "B"}, LETTERED, "B"),
    "hellaswag": (
        {"ctx_a": "It barks.", "ctx": "It barks. It is a", "endings": PETS, "label": "1"},
        "It barks. It is a\n0. owl\n1. dog",
        "1",
    ),
    "winogrande": (
        {"sentence": "The _ barks.", "option1": "owl", "option2": "dog", "answer": "2"},
        "The _ barks.\n1. owl\n2. dog",
        "2",
    ),
    "squad_hub": ({"title": "Dog", "context": STORY, "question": ASK, "answers": {"text": ["Rex"]}}, READ, "Rex"),
    "boolq": ({"question": "is rex loud", "answer": True, "passage": STORY}, f"Passage: {STORY}\nis rex loud", "true"),
    "svamp": (
        {"Body": STORY, "Question": "How many?", "Equation": "(1)", "Answer": 1},
        f"Body: {STORY}\nHow many?",
        "1",
    ),
    "dolly": ({"instruction": ASK, "context": STORY, "response": "Rex", "category": "qa"}, READ, "Rex"),
    "alpaca": (
        {"instruction": "Add.", "input": "2 3", "output": "5", "text": "Task: Add. 2 3 Reply: 5"},
        "Add.\n2 3",
        "5",
    ),
    "mnli": (
        {"gold_label": "neutral", "sentence1": STORY, "sentence1_parse": "(S Rex barks)", "sentence2": "Rex is old."},
        f"{STORY}\nSentence2: Rex is old.",
        "neutral",
    ),
    "trivia": ({"question": ASK, "answer": {"aliases": ["hound"], "value": "dog"}}, ASK, "dog"),
}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("form", ROWS)
def test_a_row_is_shown_whole_and_without_its_answer(tmp_path, form):
    row, question, answer = ROWS[form]
    pd.DataFrame([row] * 2).to_parquet(tmp_path / "a.parquet")
    for path in tmp_path / "a.parquet", write_lines(tmp_path / "a.jsonl", [row]):
        assert read_tasks(path)[0] == {"question": question, "answer": answer}
        env = make_env(str(path))
        assert env.reset(0)[0] == question and env.step(answer)[1] == 1


@pytest.mark.parametrize(
    "choices",
    [{"text": PETS, "label": ["A", "B"]}, [{"text": "owl", "label": "A"}, {"text": "dog", "label": "B"}]],
    ids=["columns", "rows"],
)
@pytest.mark.parametrize("row", [{"question": ASK, "key": "B"}, {"asked": ASK, "answer": "B"}])
def test_options_do_not_stand_in_for_a_missing_question_or_answer(tmp_path, row, choices):
    with pytest.raises(InputError, match=f"has no {'answer' if 'question' in row else 'question'} column"):
        read_tasks(write_lines(tmp_path / "a.jsonl", [row | {"choices": choices}] * 2))


def test_nested_values_stay_whole_for_other_readers(tmp_path):
    row = ROWS["verl"][0]
    assert read_table(write_lines(tmp_path / "a.jsonl", [row])).rows == [row]


def test_lists_survive_being_saved_as_csv(tmp_path):
    pd.DataFrame([{"question": ASK, "choices": PETS, "golden_answers": ["B"]}]).to_csv(tmp_path / "a.csv")
    assert read_tasks(tmp_path / "a.csv") == [{"question": LETTERED, "answer": "B"}]


def test_squad_with_a_question_that_has_no_answer(tmp_path):
    answers = [{"text": "Rex", "answer_start": 0}, {"text": "Rex barks", "answer_start": 0}]
    qas = [{"id": "1", "question": ASK, "answers": answers}, {"question": "Why?", "answers": [], "is_impossible": True}]
    squad = {"version": "v2.0", "data": [{"title": "Dogs", "paragraphs": [{"qas": qas, "context": STORY}]}]}
    (path := tmp_path / "dev.json").write_text(json.dumps(squad))
    assert read_tasks(path) == [{"question": READ, "answer": "Rex"}]
    assert read_tasks(path, ["context", "question"])[0]["question"] == f"{STORY}\n{ASK}"
    assert [objective.question for objective in plain_questions(str(path))] == [ASK]
    with pytest.warns(ClagentWarning, match="left out: 1"):
        env = make_env(str(path))
    assert env.split(1) is None and env.step("rex barks")[1] == 1


@pytest.mark.parametrize("sheet", ["", "#Instances"])
def test_superni_shows_its_definition(tmp_path, sheet):
    example = {"input": "big", "output": "small", "explanation": "They are opposites."}
    task = {"Source": ["x"], "Definition": ["Give the opposite."], "Positive Examples": [example] * 3}
    (tmp_path / "task.json").write_text(json.dumps(task | {"Instances": [{"input": "up", "output": ["down"]}]}))
    expected = [{"question": "Definition: Give the opposite.\nup", "answer": "down"}]
    assert read_tasks(f"{tmp_path}/task.json{sheet}") == expected


@pytest.mark.parametrize("end", ["\n", ",,\n"])
def test_mmlu_without_a_header(tmp_path, end):
    (path := tmp_path / "a.csv").write_text(f'{ASK},owl,dog,ant,eel,B{end}"""A"" comes before?",Q,text,input,B,D{end}')
    env = make_env(str(path))
    assert (env.size, env.actions(), env.reset(0)[0]) == (2, list("ABCD"), f"{LETTERED}\nC. ant\nD. eel")
    assert [env.step(reply)[1:3] for reply in ("E", "b")] == [(0, False), (1, True)]


def table(tmp_path, column, answers, **settings):
    rows = [{"text": f"item {n}", column: answer} for n, answer in enumerate(answers)]
    return make_env(str(write_lines(tmp_path / "a.jsonl", rows)), **settings)


def rewards(env, replies):
    return [env.reset(seed) and env.step(reply)[1] for seed, reply in enumerate(replies)]


def test_label_sets(tmp_path):
    assert table(tmp_path, "target", [0, 1] * 9).actions() == ["0", "1"]
    assert len(table(tmp_path, "intent", [f"intent_{n}" for n in range(150)] * 3).actions()) == 150
    env = table(tmp_path, "label", ["1.0", "1", "0.0", "0.0"] * 9)
    assert env.actions() == ["0", "1"] and rewards(env, ["1", "1.0", "0", "1"]) == [1, 1, 1, 0]


def test_a_row_with_no_gold_label_is_in_no_split(tmp_path):
    labels = ["-", "neutral", "entailment", "contradiction"] * 9
    with pytest.warns(ClagentWarning, match="row 1 has no answer. Such rows are left out: 9"):
        env = table(tmp_path, "gold_label", labels)
        check_env(str(tmp_path / "a.jsonl"))
    assert env.actions() == ["contradiction", "entailment", "neutral"]
    assert [env.split(seed) is None for seed in range(36)] == [label == "-" for label in labels]
    assert table(tmp_path, "gold_label", labels, labels=labels[:4]).actions() == labels[:4]


def test_an_odd_cell_changes_only_its_own_scoring(tmp_path):
    env = table(tmp_path, "answer", ["(2)", "2.5", "007", "none of them", "0", *map(str, range(1000, 1040))])
    assert rewards(env, ["-2", "2.50", "007", "None of them", "0.0", "1,000"]) == [1] * 6
    assert rewards(env, ["2", "2.6", "7", "some", "1", "1"]) == [0] * 6
    assert rewards(table(tmp_path, "answer", ["007", "00"], scoring="numeric"), ["7", "0"]) == [1, 1]


def test_full_width_answers_are_the_same_answers(tmp_path):
    assert table(tmp_path, "label", ["yes", "no"] * 9 + ["ｙｅｓ"]).actions() == ["no", "yes"]
    assert rewards(table(tmp_path, "answer", ["２．５", "7", "－３"]), ["2.50", "７", "-3"]) == [1, 1, 1]
    assert rewards(table(tmp_path, "answer", ["ＮＨＫ", "BBC"]), ["NHK", "ＢＢＣ"]) == [1, 1]


def test_an_answer_that_is_no_option_does_not_become_a_label(tmp_path):
    rows = [{"question": f"Pet {n}?", "choices": PETS, "answer": answer} for n, answer in enumerate([*"ABAB", "AB"])]
    path = str(write_lines(tmp_path / "a.jsonl", rows))
    with pytest.raises(InputError, match="row 5: the answer 'AB' is none of the options A, B"):
        make_env(path)
    assert make_env(path, labels=["A", "B", "AB"]).actions() == ["A", "B", "AB"]


def test_a_long_passage_is_cut_and_its_question_is_not(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"passage": STORY * 2000, "question": ASK, "answer": "Rex"}])
    with pytest.raises(InputError, match="over 20,000"):
        make_env(str(path))
    assert make_env(str(path), max_question_chars=35).reset(0)[0] == f"Passage: Rex barks\n{ASK}"
