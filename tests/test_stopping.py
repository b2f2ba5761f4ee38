"""One O-LoRA run is stopped in every way, and then ends as if it never had been."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from test_resume import assert_same

import clagent
from clagent.cli.main import main
from clagent.runs.folder import RunFolder
from clagent.stream.loop import StreamTrainer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")]
WORDS = "method=troubled", "steps_per_task=3", "save_freq=2"  # checkpoints at 2, 3 (a boundary), 4 and 6
STOPS = {  # in order; rollouts count from the start of each process
    "Ctrl-C": ("rollout 3", lambda command, kernel: os.killpg(command.pid, signal.SIGINT)),  # as a terminal does
    "SIGTERM": ("task 1", lambda command, kernel: command.terminate()),
    "killed kernel": ("save", lambda command, kernel: kernel.kill()),
    "kill -9": ("rollout 3", lambda command, kernel: command.kill()),
}


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stopped(words, home, place, stop):
    """Run a command until its method waits at `place`, and `stop` it. Returns what it left."""
    options = {"cwd": home, "env": os.environ | {"TROUBLE": f"wait at {place}"}, "start_new_session": True}
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **options) as command:
        children, deadline = [], time.monotonic() + 300
        try:
            while not (home / "waiting").exists():
                assert command.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            children = psutil.Process(command.pid).children(recursive=True)
            (kernel,) = (child for child in children if child.pid == int((home / "waiting").read_text()))
            (home / "waiting").unlink()
            assert clagent.load_run(home / "my run").results["status"] == "running"
            stop(command, kernel)
            error = command.communicate(timeout=120)[1]
            if command.returncode == -signal.SIGKILL:  # nobody waits for the kernel, whose pipes close before its end
                psutil.wait_procs(children, timeout=1)
            left = [child for child in children if alive(child)]
        finally:
            for process in [command, *(child for child in children if child.is_running())]:
                process.kill()
    saved = sorted(path.name.removeprefix("global_step_") for path in (home / "my run" / "checkpoints").iterdir())
    status = clagent.load_run(home / "my run").results["status"]
    return {"exit": command.returncode, "stderr": error, "left": left, "saved": saved, "status": status}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("stopping")


@pytest.fixture(scope="module")
def endings(cli, blank, small, toys, home):
    words, found = ["run", blank, *small, "tasks=[Colours,Animals]", *WORDS, "--out", "my run"], {}
    for name, (place, stop) in STOPS.items():
        found[name] = stopped([*cli.command, *words, f"plugins=[{toys}]"], home, place, stop)
        words = ["resume", "my run"]
    return found


@pytest.mark.parametrize(
    ("name", "code", "status", "saved", "advice"),
    [
        ("Ctrl-C", 1, "interrupted", ["2"], "clagent resume '"),
        ("SIGTERM", 1, "interrupted", ["3"], "clagent resume '"),
        ("killed kernel", 1, "failed", [".partial", "3"], "kernel ended early"),
        ("kill -9", -9, "interrupted", ["3", "4"], "Run folder"),
    ],
)
def test_a_stop_is_recorded_and_leaves_no_process(endings, name, code, status, saved, advice):
    ending = endings[name]
    assert (ending["exit"], ending["status"], ending["saved"], ending["left"]) == (code, status, saved, [])
    assert advice in ending["stderr"] and "Traceback" not in ending["stderr"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_schedulers_signal_saves_the_step_and_the_same_command_goes_on(
    cli, blank, small, toys, train, tmp_path, number
):
    own = "method=signalled", "steps_per_task=3"
    words = "run", blank, *small, "tasks=[Colours,Animals]", *own, f"plugins=[{toys}]", "--out", tmp_path / "run"
    assert cli(*words, env={"SIGNAL": int(number)}).returncode == 1
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["global_step_2"]
    if number == signal.SIGTERM:
        assert cli(*words).returncode == 0 == cli(*words).returncode
        assert_same(train(*own), clagent.load_run(tmp_path / "run"))
        assert "holds another run" in cli(*words[:-2], "seed=5", *words[-2:]).stderr


def test_a_slow_step_is_saved_in_passing(train, monkeypatch):
    monkeypatch.setattr("clagent.runs.loop.GRACE_SECONDS", 0)
    run = train("tasks=[Colours]", "steps_per_task=3")
    assert all(row["timing_s/save_checkpoint"] > 0 for row in run.rows()[2:])
    assert [path.name for path in run.folder.glob("episodes/train_*")] == ["train_3.jsonl"]


def test_the_step_before_a_slow_test_is_saved_in_passing(train, monkeypatch):
    def slow(trainer, evaluate=StreamTrainer._evaluate, **asked):
        return evaluate(trainer, **asked) | {"timing_s/testing": 1000}

    monkeypatch.setattr("clagent.runs.loop.GRACE_SECONDS", 1000)
    monkeypatch.setattr(StreamTrainer, "_evaluate", slow)
    rows = train("tasks=[Colours]", "steps_per_task=5", "test_freq=3", "save_freq=0").rows()
    assert [row["step"] - 1 for row in rows if row["timing_s/save_checkpoint"]] == [2, 4]


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_requeued_command_takes_its_own_host_settings(blank, small, toys, train, tmp_path, monkeypatch, command):
    own = "method=troubled", "steps_per_task=2", "save_freq=1", f"plugins=[{toys}]"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("TROUBLE", "fail at rollout 2")
        train(*own, "micro_batch_tokens=64", out=tmp_path / "run")
    words = [*small, "tasks=[Colours,Animals]", "trainer.logger=[]", *own, "micro_batch_tokens=96"]
    assert not main([command, str(blank), *words, "--out", str(tmp_path / "run" if command == "run" else tmp_path)])
    run = clagent.load_run(tmp_path / "run")
    assert run.finished and run.config.micro_batch_tokens == 96
    assert run.results["earlier_settings"] == [{"until_step": 1, "micro_batch_tokens": 64}]


def test_a_second_process_is_turned_away(endings, cli, toys, home):
    with RunFolder(home / "my run").locked():
        done = cli("resume", home / "my run", f"plugins=[{toys}]")
    assert done.returncode == 2 and "Another process is working" in done.stderr


def test_resume_runs_no_plug_in_unasked(endings, cli, home):
    done = cli("resume", home / "my run", env={"TROUBLE": "fail at start"})
    assert done.returncode == 2 and "If you trust them" in done.stderr


def test_a_fault_is_exit_1_and_resume_then_gives_the_unbroken_run(endings, cli, toys, home, train):
    words = "resume", home / "my run", f"plugins=[{toys}]"
    failed = cli(*words, env={"TROUBLE": "fail at start"})
    assert failed.returncode == 1 and "ZeroDivisionError: a fault in the plug-in" in failed.stderr
    assert "Traceback" not in failed.stderr
    done, run = cli(*words), clagent.load_run(home / "my run")
    assert done.returncode == 0 and "after Animals" in done.stdout, done.stderr
    assert_same(train(*WORDS), run)
    assert [row["step"] for row in run.rows() if row.get("cl/ortho_loss")] == [4, 5, 6]
