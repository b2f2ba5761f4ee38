"""What was acknowledged is there after reopening, a full disk, or a copy that left empty things out."""

import json
import shutil
import signal
from contextlib import closing, contextmanager

import pytest
from servers import serving
from test_hosted import winning

import clagent
from clagent.agents.model import StrandsModel
from clagent.core.records import TextReply

resource = pytest.importorskip("resource")


@contextmanager
def files_of_at_most(size):
    """The operating system cuts a write short, as it does on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def tell(agent, text):
    agent(text)
    if "train/buffer_size" in agent.model.memory.metrics():
        clagent.remember(agent, success=True)


def recalled(memory, text):
    return " ".join(turn.message for turn in memory.recall([], text))


@pytest.mark.parametrize("name", ["replay", "graph", "replay+graph"])
def test_a_memory_outlives_a_full_disk(name, minilm, tmp_path):
    with closing(clagent.make_memory(name, tmp_path)) as memory:
        agent = clagent.build_agent(StrandsModel(lambda *_, **options: TextReply("Noted.", 0, 0)), memory)
        tell(agent, "Tea is at four.")
        room = min(path.stat().st_size for path in tmp_path.rglob("*.jsonl")) + 20
        with pytest.raises(OSError, match="too large"), files_of_at_most(room):
            tell(agent, "Supper is at eight.")
        tell(agent, "Lunch is at one.")
        before = memory.state_dict()
    assert all(json.loads(line) for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines())
    with closing(clagent.make_memory(name, tmp_path)) as memory:
        assert memory.state_dict() == before
        assert "Tea is at four." in recalled(memory, "Tea?") and "Lunch is at one." in recalled(memory, "Lunch?")


@pytest.fixture
def hosted(blank, toys, train, tmp_path):
    with serving(lambda request: winning(request.body)) as server:
        words = ["sampler=openai", f"endpoint.url={server.url}/v1", "agent_proxy.reply_mode=free", "tasks=[Colours]"]
        yield lambda *more: train(*words, "method=frozen", "steps_per_task=1", *more, out=tmp_path / "run")


@pytest.mark.parametrize("name", ["replay", "graph"])
def test_the_agent_of_a_run_keeps_what_it_is_told_and_the_run_stays_as_it_was(name, hosted):
    run = hosted(f"memory={name}", *["experience_replay.example_selection=similar"] * (name == "replay"))
    stored = {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}
    with closing(clagent.strands_model(run.folder)) as first, closing(clagent.strands_model(run.folder)) as second:
        (trained,) = first.memory.metrics().values()
        tell(clagent.build_agent(first), "Tea is at four.")
        tell(clagent.build_agent(second, second.memory), "Lunch is at one.")
    with closing(clagent.strands_model(run.folder)) as model:
        assert trained > 0 and list(model.memory.metrics().values()) == [trained + 2]
        assert "Tea is at four." in recalled(model.memory, "Tea?")
    with closing(clagent.strands_model(run.folder, ["experience_replay.buffer_size=1"])) as model:
        assert list(model.memory.metrics().values()) == [trained + (1 if name == "replay" else 2)]
    with closing(clagent.strands_model(run.folder / "checkpoints" / "global_step_1")) as model:
        assert list(model.memory.metrics().values()) == [trained]
    assert all(path.read_bytes() == data for path, data in stored.items())


@pytest.mark.parametrize("lost", [["figures"], ["figures", "episodes", "checkpoints", "metrics.jsonl"]])
def test_a_killed_run_reads_as_interrupted_and_resumes_without_its_empty_parts(lost, hosted):
    run = hosted()
    results = run.results
    (run.folder / "results.json").write_text(json.dumps(results | {"status": "running"}))
    for path in (run.folder / name for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert run.results["status"] == "interrupted" and "interrupted" in repr(run)
    assert clagent.resume(run.folder).results == results and (run.folder / "figures").is_dir()


def test_metrics_with_a_torn_line_in_the_middle_are_read(hosted):
    run = hosted()
    rows, path = run.rows(), run.folder / "metrics.jsonl"
    path.write_text(path.read_text().replace("\n", '\n{"st', 1))
    assert run.rows() == rows
