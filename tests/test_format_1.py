"""What users stored in format 1 opens whole. tests/format_1 is never made again: a new format gets its own folder."""

import json
import math
import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file

import clagent
from clagent.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::clagent.ClagentWarning")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy, as the current folder. `run` is O-LoRA with a critic and both memories, on the tiny `model`."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored"))
    return clagent.load_run("run")


@pytest.fixture
def released_ranking(monkeypatch):
    """The facts that 0.1.0 would show. With the same prompts, every stored number has to come out again."""

    def words(text):
        return set(re.findall(r"\w+", text.casefold()))

    def nearest(store, text):
        def score(fact):
            shared = words(text) & words(fact.subject)
            holders = (sum(word in words(subject) for subject, _, _ in store.all) for word in shared)
            return sum(math.log(1 + len(store.all) / n) ** 2 for n in holders) / math.sqrt(len(fact.subject.split()))

        order = {word: place for place, word in enumerate(dict.fromkeys(re.findall(r"\w+", text.casefold())))}
        found = [fact for fact in store.all.values() if score(fact)]
        found.sort(key=lambda fact: min(order[word] for word in words(fact.subject) & order.keys()))
        found.sort(key=lambda fact: (-round(score(fact), 9), -store.importance(fact)))
        return [replace(fact, reply="") for fact in found[: store.settings.top_k]]

    monkeypatch.setattr("clagent.memory.graph._SearchableFacts.nearest", nearest)


def test_it_loads(stored, released_ranking):
    assert (stored.results["format"], stored.results["steps"]) == (1, [0, 2, 4])
    assert list(stored.metrics["step"]) == [0, 1, 2, 3, 4] and stored.config.memory == "replay+graph"
    assert "after ConflictB" in repr(stored) and stored.plot().axes
    assert "Blue house" in repr(clagent.show_episodes(stored, "ConflictB"))
    assert clagent.evaluate("run")["success"] == stored.results["success"][-1]


def test_it_reports(stored, capsys):
    assert main(["report", "run", "--out", "report", "--json"]) == 0
    (group,) = json.loads(capsys.readouterr().out)["comparisons"][0]["groups"]
    assert group["measures"]["final_average"]["mean"] == stored.results["final_average"]


def test_it_resumes_to_where_it_ended(stored, released_ranking):
    last, results, rows = Path("run/checkpoints/global_step_4"), stored.results, stored.rows()
    kept = last.rename("last")
    Path("run/results.json").write_text(json.dumps(results | {"status": "interrupted"}))
    resumed = clagent.resume("run", progress=False)
    assert (resumed.results["status"], resumed.results["success"]) == ("complete", results["success"])
    for key in "train/facts", "train/buffer_size", "train/success", "cl/ortho_loss", "critic/loss":
        assert resumed.rows()[-1][key] == pytest.approx(rows[-1][key], rel=1e-2)
    then, now = (load_file(folder / "actor" / "stack.safetensors") for folder in (kept, last))
    assert then.keys() == now.keys() and all(now[key].allclose(then[key], atol=1e-4) for key in then)


def test_its_graph_opens(stored, minilm):
    with closing(clagent.make_memory("graph", "run/memory")) as memory:
        assert memory.metrics()["train/facts"] == stored.rows()[-1]["train/facts"] > 0
        assert memory.recall([], "Red house: Baker or Pirate?")[-1].message.endswith("Pirate? | won by | Pirate")


def test_a_mem0_folder_opens(stored, minilm):
    with closing(
        clagent.make_memory("mem0", "memories", embedder=str(shutil.copytree(minilm, "all-MiniLM-L6-v2")))
    ) as memory:
        assert memory.recall([], "When is tea?")[-1].message == "Remembered: Tea is at four."
