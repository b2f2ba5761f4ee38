"""Input past a limit, and damaged run folders, each in a process that has little memory and time to spare."""

import hashlib
import json
import multiprocessing
import os
import shutil
import sys
from contextlib import redirect_stderr
from pathlib import Path

import psutil
import pytest

import clagent
from clagent.runs.cli import main

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space"),
    pytest.mark.filterwarnings("ignore::clagent.ClagentWarning"),
]
SPARE_BYTES, CPU_SECONDS = 1 << 30, 30


def capped_main(words):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    with open("stderr", "w", encoding="utf-8") as log, redirect_stderr(log):
        sys.exit(main(words))


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """The message with which `clagent *words` exits with 2. It is forked from a process that has the imports."""
    context = multiprocessing.get_context("forkserver")
    ours = [f"clagent.runs.{name}" for name in ("api", "agent", "report", "reuse")]
    context.set_forkserver_preload([*ours, "pytest", "transformers.models.llama.modeling_llama"])

    def run(*words):
        process = context.Process(target=capped_main, args=[list(map(str, words))])
        process.start()
        process.join(300)
        process.kill()
        message = Path("stderr").read_text(encoding="utf-8")
        assert process.exitcode == 2 and len(message) < 2000, message[:2000]
        return message

    multiprocessing.forkserver.ensure_running()  # before the folder changes, for it outlives this test
    monkeypatch.chdir(tmp_path)
    return run


def doubling(first, then, times):
    """Settings of which each is twice the one before."""
    lines = [f"a0: &a0 {first}", *(f"a{n}: &a{n} {then.replace('@', f'a{n - 1}')}" for n in range(1, times))]
    return "\n".join(lines)


CONFIGURATIONS = {
    "bytes": ("#" * (1 << 20) + "\n", "the limit is 1,048,576"),
    "values": ("tasks: [" + "a," * 500_000 + "]", "100,000 values"),
    "depth": ("a: " + "{a: " * 200 + "}" * 200, "50 levels"),
    "dotted key": ("? " + "a." * 5000 + "a\n: 1", "50 levels"),
    "aliases": (doubling("[x, x]", "[*@, *@]", 40), "100,000 values"),
    "merges": (doubling("{x: 1}", "{<<: [*@, *@]}", 40), "100,000 values"),
    "aliases of a long text": (f"a: &a {'x' * 500_000}\ntasks: [{'*a,' * 20_000}]", "1,048,576 characters"),
    "aliases in aliases": (doubling("x", "[*@]", 400), "50 levels"),
    "references in texts": (doubling("x" * 1000, "'${@}${@}'", 40), "1,048,576 characters"),
    "references in lists": (doubling("[x]", "['${@}', '${@}']", 20), "100,000 values"),
    "references to nothing": (doubling("''", "'${@}${@}'", 40), "100,000 values"),
    "oc.env": ("trainer: {project_name: '${oc.env:PATH}'}", "no resolver"),
    "oc.create": ("tasks: \"${oc.create:'[MiniBandit]'}\"", "no resolver"),
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_configuration_past_a_limit(refusal, name):
    text, cause = CONFIGURATIONS[name]
    Path("theirs.yaml").write_text(text)
    Path("mine.yaml").write_text("defaults: [quickstart, theirs]")
    assert cause in refusal("run", "mine.yaml", "--dry-run")


@pytest.mark.parametrize(
    ("files", "named", "text", "cause"),
    [(60, 1, "", "50 files"), (40, 2, "", "reached twice"), (3, 1, "x" * 500_000, "1,048,576 characters")],
    ids=["chain", "doubling", "sum"],
)
def test_files_past_a_limit_together(refusal, files, named, text, cause):
    for n in range(files):
        Path(f"f{n}.yaml").write_text(f"defaults: {[f'f{n + 1}'] * named * (n + 1 < files)}\na{n}: {text}")
    assert cause in refusal("run", "f0.yaml", "--dry-run")


OVERRIDES = {
    "length": ("tasks=[" + "a," * 500_000 + "a]", "20,000 characters"),
    "dotted key": ("a." * 5000 + "a=1", "50 levels"),
    "brackets": ("tasks=" + "[" * 60 + "]" * 60, "50 levels"),
    "more brackets": ("tasks=" + "[" * 5000 + "]" * 5000, "50 levels"),
    "digits": ("seed=" + "9" * 5000, "seed"),
    "range": ("seed=sort(range(1000000000000))", "several values"),
    "tasks": ("tasks=[" + "a," * 1000 + "a]", "at most 1000"),
    "oc.env": ("trainer.project_name=${oc.env:PATH}", "no resolver"),
}


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_past_a_limit(refusal, name):
    word, cause = OVERRIDES[name]
    assert cause in refusal("run", word, "--dry-run")


def test_a_sweep_past_its_limit(refusal):
    assert "1,000 runs" in refusal("sweep", "seed=range(1000000000000)")


ROW = '{"question": "q", "answer": %s}'
TABLES = {  # a beginning, a piece and how often it is repeated, an end, and the cause
    "cell.csv": ("question,answer\nq,", "x", 5_000_000, "", "1,000,000 characters"),
    "cell.json": ('{"answer": "a", "question": "', "x", 5_000_000, '"}', "1,000,000 characters"),
    "deep.json": (ROW % ("[" * 60 + "]" * 60), "", 0, "", "50 levels"),
    "deeper.json": ("", "[", 5_000_000, "", "50 levels"),
    "columns.csv": ("question,answer", ",c", 1000, "\nq,a", "1,000 columns"),
    "wide.csv": ("question,answer", ",cc", 5_000_000, "\nq,a", "1,000 columns"),
    "rows.json": ("[", "{},", 2_000_000, "{}]", "2,000,000 rows"),
    "cells.csv": ("question,answer\n", "ab,", 25_000_000, "", "20,000,000 cells"),
    "cells.json": ("[", "[[]],", 12_000_000, "[]]", "20,000,000 cells"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_past_a_limit(refusal, name):
    start, piece, times, end, cause = TABLES[name]
    Path(name).write_text(start + piece * times + end)
    assert cause in refusal("tasks", name)
    Path(name).unlink()


def make_huge(path):
    """A terabyte that takes no space."""
    path.touch()
    os.truncate(path, 1 << 40)


@pytest.mark.parametrize(
    "words",
    [
        "tasks huge.csv",
        "run --dry-run chat_template=huge.csv",
        "run --dry-run trainer.general_text=huge.csv",
        "kg query huge.csv ASK{}",
        "play CoordSokoban path=huge.csv",
    ],
)
def test_a_file_past_its_size_is_not_read(refusal, words):
    make_huge(Path("huge.csv"))
    assert "the limit is" in refusal(*words.split())
    Path("huge.csv").unlink()


@pytest.fixture(scope="module")
def sound(train):
    return train("tasks=[MiniBandit]", "trainer.general_tokens=0", "steps_per_task=1").folder


@pytest.fixture
def folder(sound, tmp_path):
    yield shutil.copytree(sound, tmp_path / "run")
    shutil.rmtree(tmp_path / "run")


def change(path, **entries):
    """Set entries of a JSON object, or drop those that are `...`."""
    record = json.loads(path.read_text()) | entries
    path.write_text(json.dumps({key: value for key, value in record.items() if value is not ...}))


CHECKPOINT = "checkpoints/global_step_1"
READERS = {
    "results.json": "report",
    "config.yaml": "report",
    "metrics.jsonl": "report",
    f"{CHECKPOINT}/metadata.json": "eval",
    f"{CHECKPOINT}/actor/state.json": "eval",
    f"{CHECKPOINT}/actor/stack.safetensors": "eval",
}
HARM = {
    "huge": make_huge,
    "deep": lambda path: path.write_text("[" * 100_000 + "\n"),
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_of_a_run_is_named(refusal, folder, name, harm):
    HARM[harm](folder / name)
    assert Path(name).name in refusal(READERS[name], folder)


@pytest.mark.parametrize(
    "entries",
    [{"status": ...}, {"warnings": 3}, {"error": "x"}, {"random": []}, {"steps": [0]}, {"host": float("nan")}],
    ids=str,
)
def test_results_of_the_wrong_form(folder, capsys, entries):
    change(folder / "results.json", **entries)
    for words in ["resume", folder], ["report", folder, "--out", folder / "report"]:
        assert main(list(map(str, words))) == 2 and "results.json is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["[]", "{}", '{"step": "2"}', '{"step": 2, "train/episodes": "all"}', '{"step": 2, "actor/loss": NaN}']
)
def test_metrics_of_the_wrong_form(folder, capsys, line):
    (folder / "metrics.jsonl").write_text(line + "\n")
    assert main(["report", str(folder), "--out", str(folder / "report")]) == 2
    assert "metrics.jsonl is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"ranks": [4, 1_000_000]}, "does not fit"),
        ({"ranks": [4] * 100_000}, "does not fit"),
        ({"ranks": [4, -1]}, "ranks"),
        ({"active": ["adapter_7"]}, "active"),
        ({"sides": ["__class__"]}, "sides"),
        ({"step": ...}, "step"),
        ({"sha256": {}}, "state.json"),
    ],
    ids=["wide", "many", "negative", "active", "sides", "step", "digests"],
)
def test_metadata_of_the_wrong_form(refusal, folder, entries, cause):
    change(folder / CHECKPOINT / "metadata.json", **entries)
    assert cause in refusal("eval", folder)


def vouch_for(checkpoint, name):
    digests = json.loads((checkpoint / "metadata.json").read_text())["sha256"]
    digest = hashlib.sha256((checkpoint / name).read_bytes()).hexdigest()
    change(checkpoint / "metadata.json", sha256=digests | {name: digest})


@pytest.mark.parametrize("name", ["../../results.json", "actor/../../../results.json", "{}/results.json"])
def test_a_checkpoint_names_no_file_outside_it(refusal, folder, name):
    vouch_for(folder / CHECKPOINT, name.format(folder))
    assert "metadata.json is damaged: sha256" in refusal("eval", folder)


@pytest.mark.parametrize("text", ["[" * 100_000, '{"method": {}}'], ids=["deep", "partial"])
def test_a_state_of_the_wrong_form_with_the_right_digest(refusal, folder, text):
    (folder / CHECKPOINT / "actor/state.json").write_text(text)
    vouch_for(folder / CHECKPOINT, "actor/state.json")
    assert "state.json is damaged" in refusal("eval", folder)


@pytest.mark.parametrize(
    "text",
    ["{", "[]", " " * 20_000, '{"id": "../x", "timestamp": "20260101_000000", "project": "p", "step": 0}'],
    ids=["cut", "list", "long", "path"],
)
def test_a_damaged_note_of_what_wandb_has(folder, monkeypatch, text):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    change(folder / "results.json", status="interrupted")
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("logger: []", "logger: [wandb]"))
    (folder / "wandb").mkdir()
    (folder / "wandb/sent.json").write_text(text)
    with pytest.raises(clagent.InputError, match=r"sent\.json"):
        clagent.resume(folder, overrides=["trust=true"])
