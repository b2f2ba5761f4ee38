"""The real W&B client, offline, and TensorBoard's own reader, on a run that is interrupted and resumed."""

import json
import re
import sys
from unittest import mock

import pytest

import clagent
from clagent.cli.main import main
from clagent.stream import loop
from clagent.stream.agent import Agent


@pytest.fixture(scope="module")
def resumed(train, tmp_path_factory):
    """Step 3 is logged, lost to an interruption before any checkpoint has it, and taken again."""
    home, step = tmp_path_factory.mktemp("tracking"), loop.take_step

    def interrupted(agent, tag, number):
        if number == 4:
            raise KeyboardInterrupt
        return step(agent, tag, number)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODE": "offline", "PROJECT": "trial", "ERROR_REPORTING": "false"}.items():
            patch.setenv(f"WANDB_{name}", value)
        for name in "CACHE", "CONFIG", "DATA":
            patch.setenv(f"WANDB_{name}_DIR", str(home / name))
        try:
            with mock.patch.object(loop, "take_step", interrupted), pytest.raises(KeyboardInterrupt):
                search = "tools.search_url='https://search.example/?q={query}&key=hunter2'"
                train("method=olora", "trainer.logger=[wandb,tensorboard]", search, out=home / "run")
            assert clagent.load_run(home / "run").rows()[-1]["step"] == 3
            yield clagent.resume(home / "run")
        finally:
            sys.modules["wandb"].teardown()


def records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""  # a LevelDB log: 32 KiB blocks of pieces with 7-byte headers
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def test_wandb_gets_no_secret(resumed):
    sent = b"".join(path.read_bytes() for path in resumed.folder.glob("wandb/offline-run-*/*.wandb"))
    assert b"key=REDACTED" in sent and b"hunter2" not in sent


def test_wandb_gets_each_row_once_under_the_name_of_its_stage(resumed):
    rows, ids = {}, set()
    for path in sorted(resumed.folder.glob("wandb/offline-run-*/*.wandb")):
        found = list(records(path))
        run = next(record.run for record in found if record.HasField("run"))
        assert run.project == "trial" and re.fullmatch(r"\d{8}_\d{6}_olora", run.run_group)
        ids.add(run.run_id)
        for items in (record.history.item for record in found if record.HasField("history")):
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            rows.setdefault(run.display_name.removeprefix(run.run_group), []).append(row)
    steps = {name: [row["_step"] for row in logged] for name, logged in rows.items()}
    assert steps == {"_colours": [0, 1, 2], "_animals": [3, 4]} and len(ids) == 2
    for key in "actor/loss", "val-env/Colours/success", "timing_s/step", "perf/tokens_per_second":
        assert rows["_animals"][-1][key] == resumed.rows()[-1][key]


def test_tensorboard_has_each_row_once(resumed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(resumed.folder / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("actor/loss")] == [1, 2, 3, 4]
    assert [event.value for event in events.Scalars("actor/loss")] == pytest.approx(
        [row["actor/loss"] for row in resumed.rows()[1:]]
    )


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
@pytest.mark.parametrize("option", ["--dry-run", "--json"])
def test_a_missing_extra_is_exit_2_before_anything_starts(blank, small, tmp_path, monkeypatch, capsys, name, option):
    monkeypatch.setitem(sys.modules, name, None)
    assert main(["run", str(blank), *small, f"trainer.logger=[{name}]", option, "--out", str(tmp_path / "run")]) == 2
    assert f'pip install -e ".[{name}]"' in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_wandb_variable_alone_sends_nothing_and_says_so(train, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with pytest.warns(clagent.ClagentWarning, match="no effect without"):
        assert not (train("tasks=[Colours]").folder / "wandb").exists()


def test_the_host_is_recorded_before_the_model_loads_and_kept_when_it_changes(train, tmp_path):
    with mock.patch.object(Agent, "__init__", side_effect=MemoryError), pytest.raises(MemoryError):
        train("tasks=[Colours]", out=tmp_path)
    host = clagent.load_run(tmp_path).results["host"]
    assert host["torch"] and host["processor"] and {"git_commit", "model_revision"} <= host.keys()
    with mock.patch("platform.python_version", return_value="3.99.0"):
        results = clagent.resume(tmp_path).results
    assert (results["earlier_hosts"], results["host"]["python"]) == ([host], "3.99.0")
