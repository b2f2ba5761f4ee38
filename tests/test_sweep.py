"""`clagent sweep`, with real processes and kernels."""

import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import nbformat
import psutil
import pytest

import clagent
from clagent.runs.cli import main

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and a shell")
SPY = """
import os
from clagent import BaseCLMethod, register_cl_method

@register_cl_method("spy")
class Spy(BaseCLMethod):
    def on_task_start(self, task_idx, task_name, checkpoint_path=None):
        with open("seen", "w") as file:
            file.write(os.environ["CUDA_VISIBLE_DEVICES"])
"""


@pytest.fixture(scope="module")
def swept(cli, blank, small, toys, tmp_path_factory):
    """One sweep on two make-believe GPUs: stopped by Ctrl-C, started again with a fault, and then without."""
    home = tmp_path_factory.mktemp("sweep")
    (home / "spy's é.py").write_text(SPY)
    (home / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-a, 0, 100\\nGPU-busy, 90, 100\\nGPU-c, 1, 100\\n'")
    (home / "nvidia-smi").chmod(0o755)
    words = ["sweep", blank, *small, "system.device=auto", "tasks=[Colours]", "method=troubled,spy", "test_freq=0"]
    words += [f"plugins=['{toys}',\"spy's é.py\"]", "--json"]
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env["PATH"] = f"{home}{os.pathsep}{env['PATH']}"
    options = {"cwd": home, "env": env | {"TROUBLE": "wait at task 0"}, "start_new_session": True, "text": True}
    with subprocess.Popen([*cli.command, *words], stderr=subprocess.PIPE, **options) as command:
        children, deadline = [], time.monotonic() + 300
        try:
            while not ((home / "waiting").exists() and list(home.glob("*/*/method-spy/figures/run.pdf"))):
                assert command.poll() is None and time.monotonic() < deadline, command.stderr.read()
                time.sleep(0.1)
            (spy,) = home.glob("*/*/method-spy")
            while clagent.load_run(spy).results["status"] != "complete":
                assert time.monotonic() < deadline
                time.sleep(0.1)
            children = psutil.Process(command.pid).children(recursive=True)
            os.killpg(command.pid, signal.SIGINT)
            error = command.communicate(timeout=120)[1]
            left = [child for child in children if child.is_running()]
        finally:
            for process in [command, *(child for child in children if child.is_running())]:
                process.kill()
    status = clagent.load_run(spy.with_name("method-troubled")).results["status"]
    stopped = SimpleNamespace(exit=command.returncode, error=error, left=left, children=children, status=status)
    seen = (home / "seen").read_text()
    (home / "seen").unlink()
    failed = cli(*words, cwd=home, env={"TROUBLE": "fail at task 0", "CUDA_VISIBLE_DEVICES": ""})
    done = cli(*words, cwd=home, env={"CUDA_VISIBLE_DEVICES": ""})
    return SimpleNamespace(home=home, folder=spy.parent, stopped=stopped, seen=seen, failed=failed, done=done)


def test_runs_go_side_by_side_on_the_free_gpus(swept):
    assert swept.seen == "GPU-c" and "[method-troubled] Run 1 of 2, on GPU GPU-a" in swept.stopped.error


def test_ctrl_c_leaves_no_process(swept):
    stopped = swept.stopped
    assert (stopped.exit, stopped.left, stopped.status) == (1, [], "interrupted") and len(stopped.children) >= 2
    assert "The same command continues" in stopped.error and "Traceback" not in stopped.error


def test_a_failed_run_is_named_and_the_rest_are_reported(swept):
    shown = json.loads(swept.failed.stdout)
    assert swept.failed.returncode == 1 and "1 of 2 runs failed" in swept.failed.stderr
    assert shown["failures"] == {"method-troubled": "ZeroDivisionError: a fault in the plug-in"}
    assert [group["label"] for group in shown["report"]["comparisons"][0]["groups"]] == ["spy"]


def test_the_same_command_finishes_the_sweep_and_repeats_nothing(swept):
    assert swept.done.returncode == 0, swept.done.stderr
    assert not (swept.home / "seen").exists() and "of which 1 finished earlier" in swept.done.stderr
    shown = json.loads(swept.done.stdout)
    assert [group["label"] for group in shown["report"]["comparisons"][0]["groups"]] == ["spy", "troubled"]
    cells = nbformat.read(swept.folder / "method-troubled" / "notebook.ipynb", 4).cells
    assert all(cell.execution_count for cell in cells if cell.cell_type == "code")
    assert (swept.folder / "report" / "stages_1.pdf").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["method=baseline,olara"], "method-olara: Unknown method"),
        (["task_order=01,12"], "task_order 12 has to name each task once"),
        (["seed=1,1"], "the same run"),
        (["seed=0,1", "seed=2"], "the same run"),
        (["seed=0,-1"], "seed"),
    ],
)
def test_every_combination_is_checked_before_any_runs(blank, small, toys, tmp_path, capsys, words, cause):
    out = tmp_path / "out"
    assert main(["sweep", str(blank), *small, "tasks=[Colours,Animals]", *words, "--out", str(out)]) == 2
    assert cause in capsys.readouterr().err and not out.exists()


def test_a_run_is_known_by_its_settings_and_never_taken_for_another(train, blank, small, tmp_path, capsys):
    train("tasks=[Colours]", "seed=0", out=tmp_path / "seed-0")
    train("tasks=[Colours]", "seed=1", out=tmp_path / "any name")
    words = ["sweep", str(blank), *small, "tasks=[Colours]", "seed=0,1", "--out", str(tmp_path)]
    assert main(words) == 0 and "of which 2 finished earlier" in capsys.readouterr().err
    assert main([*words, "lora.rank=2"]) == 2 and "holds a run with another lora.rank" in capsys.readouterr().err
