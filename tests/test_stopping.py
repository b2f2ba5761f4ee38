"""One run is stopped in every way, and then finished."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import clagent

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
STOPS = {
    "Ctrl-C": lambda command, kernel: os.killpg(command.pid, signal.SIGINT),  # a terminal signals the whole group
    "SIGTERM": lambda command, kernel: command.terminate(),
    "killed kernel": lambda command, kernel: kernel.kill(),
}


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
            stop(command, kernel)
            error = command.communicate(timeout=120)[1]
            left = [child for child in children if child.is_running()]
        finally:
            for process in [command, *(child for child in children if child.is_running())]:
                process.kill()
    return {"exit": command.returncode, "stderr": error, "left": left, **clagent.load_run(home / "my run").results}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("stopping")


@pytest.fixture(scope="module")
def endings(cli, blank, small, toys, home):
    """The first stop comes between two tasks. The others come early in a resumed run, which is cheaper."""
    words = ["run", blank, *small, "tasks=[Colours,Animals]", "method=troubled", "--out", "my run"]
    found = {}
    for name, stop in STOPS.items():
        found[name] = stopped([*cli.command, *words, f"plugins=[{toys}]"], home, "start" if found else "task 1", stop)
        words = ["resume", "my run"]
    return found


@pytest.mark.parametrize(
    ("name", "status", "advice"),
    [
        ("Ctrl-C", "interrupted", "clagent resume '"),
        ("SIGTERM", "interrupted", "clagent resume '"),
        ("killed kernel", "failed", "kernel ended early"),
    ],
)
def test_a_stop_is_recorded_and_leaves_no_process(endings, name, status, advice):
    ending = endings[name]
    assert (ending["exit"], ending["status"], ending["steps"], ending["left"]) == (1, status, [0, 2], [])
    assert advice in ending["stderr"] and "Traceback" not in ending["stderr"]


def test_resume_runs_no_plug_in_unasked(endings, cli, home):
    done = cli("resume", home / "my run", env={"TROUBLE": "fail at start"})
    assert done.returncode == 2 and "If you trust them" in done.stderr


def test_a_fault_is_exit_1_and_resume_then_finishes(endings, cli, toys, home):
    words = "resume", home / "my run", f"plugins=[{toys}]"
    failed = cli(*words, env={"TROUBLE": "fail at start"})
    assert failed.returncode == 1 and "ZeroDivisionError: a fault in the plug-in" in failed.stderr
    assert "Traceback" not in failed.stderr
    done, run = cli(*words), clagent.load_run(home / "my run")
    assert done.returncode == 0 and "after Animals" in done.stdout, done.stderr
    assert (run.results["status"], run.results["error"]) == ("complete", None)
    assert [row["step"] for row in run.rows()] == [0, 1, 2, 3, 4]
