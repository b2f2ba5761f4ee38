"""The table reader and the Table environment, on real files and on files written by peer libraries."""

import csv
import io
import json
import os
import subprocess
import sys
import zipfile
from collections import Counter

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clagent.core.errors import ClagentWarning, InputError
from clagent.envs.qa.questions import read_tasks
from clagent.envs.registry import make_env
from clagent.files.tables import read_table

TASKS = [
    {"question": "Who is Bond?", "answer": "007"},
    {"question": "Namibia, in short; please", "answer": "NA"},
    {"question": 'Say "café"\nagain', "answer": "café"},
    {"question": "Half of 5?", "answer": "2.50"},
]
FRAME = pd.DataFrame(TASKS)
WRITERS = {
    "plain.csv": lambda path: FRAME.to_csv(path, index=False),
    "indexed.csv": lambda path: FRAME.to_csv(path, encoding="utf-8-sig", lineterminator="\r\n"),
    "europe.csv": lambda path: FRAME.to_csv(path, index=False, sep=";", encoding="cp1252"),
    "unicode.txt": lambda path: FRAME.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "shouted.tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t", header=[" QUESTION ", "Correct_Answer"]),
    "titled.csv": lambda path: path.write_text("Quiz; week 3\n\nQuestion\n" + FRAME.to_csv(index=False) + ",\n\n"),
    "fenced.csv": lambda path: path.write_text(f"```csv\n{FRAME.to_csv(index=False)}```\n"),
    "joined.csv": lambda path: path.write_text(FRAME[:2].to_csv(index=False) + FRAME[2:].to_csv(index=False)),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "groups.parquet": lambda path: FRAME.to_parquet(path, row_group_size=3),
    "categories.parquet": lambda path: FRAME.astype("category").to_parquet(path),
    "offset.xlsx": lambda path: FRAME.to_excel(path, index=False, startrow=3, startcol=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_gives_the_same_tasks(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_tasks(tmp_path / name) == TASKS


def test_a_workbook_with_several_tables_needs_a_sheet(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"Notes": ["none"]}).to_excel(writer, sheet_name="Cover")
        FRAME[:1].to_excel(writer, sheet_name="One")
        FRAME[1:].to_excel(writer, sheet_name="Two")
    with pytest.raises(InputError, match=r"book\.xlsx#One, .*book\.xlsx#Two\.$"):
        read_tasks(path)
    assert read_tasks(f"{path}#two") == TASKS[1:]
    with pytest.raises(InputError, match="no sheet 'Three'"):
        read_tasks(f"{path}#Three")


def test_an_unreadable_cell_matters_only_in_a_used_column(tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "answer", "ratio"], ["x", 18, "#DIV/0!"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read_tasks(tmp_path / "a.xlsx") == [{"question": "x", "answer": "18"}]
    with pytest.raises(InputError, match="row 2: 'ratio' holds the spreadsheet error #DIV/0!"):
        read_tasks(tmp_path / "a.xlsx", answer="ratio")


@pytest.mark.parametrize("name", ["groups.parquet", "offset.xlsx"])
def test_a_cut_off_file_is_an_input_error(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be read as"):
        read_table(path)


def test_xml_entities_in_a_workbook_are_refused(tmp_path):
    FRAME.to_excel(tmp_path / "clean.xlsx")
    with zipfile.ZipFile(tmp_path / "clean.xlsx") as clean, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as changed:
        for name in clean.namelist():
            entity = b'<!DOCTYPE worksheet [<!ENTITY a "aaaa">]><worksheet '
            changed.writestr(name, clean.read(name).replace(b"<worksheet ", entity))
    with pytest.raises(InputError, match="cannot be read as an xlsx"):
        read_table(tmp_path / "a.xlsx")


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x], lambda x: {"a": [x]}])
def test_parquet_is_measured_unpacked(tmp_path, nest):
    pq.write_table(pa.table({"q": [nest("x" * 3000)] * 1000}), path := tmp_path / "a.parquet", row_group_size=400)
    assert path.stat().st_size < 100_000
    with pytest.raises(InputError, match="once unpacked"):
        read_table(path, max_bytes=1_000_000)
    assert read_table(path).rows[-1] == {"q": nest("x" * 3000)}


PIECES = ['"', ",", ";", "\t", "\n", " ", "{", "}", "[", "]", ":", '"q"', '"a"', "q", "a", "1", "null", "q,a\n", "é"]
JSON = st.recursive(
    st.sampled_from([None, 1, 0.5, True, "", "q", "a", float("inf")]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["q", "a", "", "columns", "data"]), inner)
    ),
    max_leaves=8,
)


@given(st.lists(st.sampled_from(PIECES)).map("".join) | JSON.map(json.dumps), st.sampled_from(["csv", "tsv", "json"]))
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, text, suffix):
    path = tmp_path_factory.mktemp("any") / f"file.{suffix}"
    path.write_text(text)
    for read in (lambda: read_table(path).rows, lambda: read_tasks(path)):
        try:
            assert read()
        except InputError as error:
            assert str(path) in str(error)


CELLS = st.lists(st.sampled_from(['"', ",", ";", "|", "\t", "\n", " ", "x"]), max_size=5).map("".join)


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;"))
def test_a_valid_csv_is_never_blamed_on_a_quote(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    (path := tmp_path_factory.mktemp("valid") / "a.csv").write_text(text.getvalue())
    with pytest.raises(InputError, match=r"has no question column|is empty"):
        read_tasks(path)


HUB_SCRIPT = """
import json, sys
from clagent.core.errors import InputError
from clagent.envs.qa.questions import read_tasks
for source in sys.argv[1:]:
    try:
        print(json.dumps(read_tasks(source)))
    except InputError as error:
        print(json.dumps(str(error)))
"""


def test_a_hub_data_set_through_the_datasets_library(tmp_path):
    folder = tmp_path / "reviews"
    folder.mkdir()
    label = {"_type": "ClassLabel", "names": ["bad", "good"]}
    about = json.dumps({"info": {"features": {"text": {"_type": "Value", "dtype": "string"}, "label": label}}})
    for split, number in (("train", 1), ("test", 0)):
        table = pa.table({"text": [split], "label": [number]}, metadata={"huggingface": about})
        pq.write_table(table, folder / f"{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in ("train", "test")]
    card = json.dumps({"configs": [{"config_name": "main", "data_files": files}]})
    (folder / "README.md").write_text(f"---\n{card}\n---\n")
    sources = [f"hf:{folder}{tail}" for tail in ("", ":main", ":test", ":main:test", ":dev", ":other:test", "/absent")]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-c", HUB_SCRIPT, *sources], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    train, test = [{"question": "train", "answer": "good"}], [{"question": "test", "answer": "bad"}]
    assert results[:4] == [train, train, test, test]
    assert "has no split 'dev'. Its splits: train, test" in results[4]
    assert "'other'" in results[5] and "cannot be read as a Hub data set" in results[6]


def reward(env, seed, reply=None):
    env.reset(seed)
    return env.step(env.solve()[0] if reply is None else reply)[1]


@pytest.mark.parametrize(("name", "labels"), [("agnews", 4), ("amazon", 5), ("dbpedia", 14)])
def test_text_stream(data, name, labels):
    folder = data / "text_stream"
    env = make_env(str(folder / f"{name}_train.json"), test_path=folder / f"{name}_test.json")
    assert len(env.actions()) == labels and all(label in env.instruction for label in env.actions())
    assert Counter(map(env.split, range(env.size)))["test"] == 300
    assert all(reward(env, seed) == 1 for seed in range(env.size))
    assert all(sum(reward(env, seed, label) for label in env.actions()) == 1 for seed in range(0, env.size, 10))


def test_gsm8k_as_a_table(data):
    env = make_env(str(data / "gsm8k" / "test.jsonl"))
    assert (env.size, env.scoring, env.actions()) == (1319, "numeric", None)
    for seed, line in enumerate((data / "gsm8k" / "test.jsonl").read_text().splitlines()):
        gold = int(json.loads(line)["answer"].rpartition("####")[2].replace(",", ""))
        assert [reward(env, seed, reply) for reply in (f"{gold}.0", f"{gold + 1}", f"0 or {gold}")] == [1, 0, 0]


def test_duplicates_share_a_split_and_clashes_are_reported(tmp_path):
    rows = [f"Item {n},x{n}\n item  {n},x{n}" for n in range(30)]
    (path := tmp_path / "a.csv").write_text("\n".join(["q,a", *rows, "ITEM 0,other"]))
    with pytest.warns(ClagentWarning, match="row 62 repeats the question of .*row 2 with another answer"):
        env = make_env(str(path))
    assert len({(env.identify(seed), env.split(seed)) for seed in range(env.size)}) == 30


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    (path := tmp_path_factory.mktemp("numbers") / "a.csv").write_text("q,a\nx,18\ny,7")
    return path


@given(
    st.text() | st.text("0123456789 ,./e-+$%#{}\\"),
    st.sampled_from(["exact", "numeric", "f1", "rouge_l", "label"]),
)
def test_no_reply_raises(numbers, reply, scoring):
    env = make_env("Table", path=numbers, scoring=scoring)
    _, score, done, info = env.step(reply)
    assert 0 <= score <= 1 and done is info["valid"] and info["success"] is (score == 1)
