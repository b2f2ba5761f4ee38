"""`clagent sweep`, with real processes and kernels."""

import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import nbformat
import psutil
import pytest
import submitit
from test_stopping import alive

import clagent
from clagent.cli.main import main
from clagent.cli.slurm import Command, slurm_executor

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and a shell")
SPIES = """
import os, sys, time
from pathlib import Path
from clagent import BaseCLMethod, register_cl_method

@register_cl_method("first")
@register_cl_method("second")
class Spy(BaseCLMethod):
    def __init__(self, config):  # called before PyTorch is imported, which keeps the tests short
        super().__init__(config)
        if "ipykernel" in sys.orig_argv and os.environ["TROUBLE"] == "wait":
            Path(f"{config['name']} waits on {os.environ['CUDA_VISIBLE_DEVICES']}").touch()
            time.sleep(300)
        if "ipykernel" in sys.orig_argv and os.environ["TROUBLE"] == config["name"]:
            raise ZeroDivisionError("a fault in the plug-in")
"""


def stopped_sweep(words, home, stop):
    """Start a sweep, and `stop` it once both of its runs wait."""
    for path in home.glob("* waits on *"):
        path.unlink()
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env |= {"PATH": f"{home}{os.pathsep}{env['PATH']}", "TROUBLE": "wait"}
    options = {"cwd": home, "env": env, "start_new_session": True, "text": True}
    with subprocess.Popen(words, stderr=subprocess.PIPE, **options) as command:
        children, deadline = [], time.monotonic() + 300
        try:
            while len(list(home.glob("* waits on *"))) < 2:
                assert command.poll() is None, command.stderr.read()
                assert time.monotonic() < deadline
                children = psutil.Process(command.pid).children(recursive=True)
                time.sleep(0.2)
            stop(command)
            error = command.communicate(timeout=120)[1]
            while command.returncode < 0 and any(map(alive, children)) and time.monotonic() < deadline:
                time.sleep(0.2)  # the runs have to notice for themselves
            left = list(filter(alive, children))
        finally:
            for process in [command, *(child for child in children if child.is_running())]:
                process.kill()
    statuses = [clagent.load_run(run).results["status"] for run in home.glob("*/*/method-*")]
    return SimpleNamespace(exit=command.returncode, error=error, left=left, children=children, statuses=statuses)


@pytest.fixture(scope="module")
def swept(cli, blank, small, toys, tmp_path_factory):
    """One sweep: killed, then stopped by Ctrl-C, on two make-believe GPUs; then started with a fault in one run."""
    home = tmp_path_factory.mktemp("sweep")
    (home / "spy's é.py").write_text(SPIES)
    (home / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-a, 0, 100\\nGPU-busy, 90, 100\\nGPU-c, 1, 100\\n'")
    (home / "nvidia-smi").chmod(0o755)
    words = ["sweep", blank, *small, "system.device=auto", "tasks=[Colours]", "method=first,second", "test_freq=0"]
    words += [f"plugins=['{toys}',\"spy's é.py\"]", "--json"]
    killed = stopped_sweep([*cli.command, *words], home, lambda command: command.kill())
    stopped = stopped_sweep([*cli.command, *words], home, lambda command: os.killpg(command.pid, signal.SIGINT))
    (folder,) = (home / "papermill_runs").iterdir()
    again = cli(*words, cwd=home, env={"TROUBLE": "first", "CUDA_VISIBLE_DEVICES": ""})
    return SimpleNamespace(home=home, folder=folder, killed=killed, stopped=stopped, again=again)


@pytest.mark.slow
def test_runs_go_side_by_side_on_the_free_gpus(swept):
    assert {path.name for path in swept.home.glob("* waits on *")} == {"first waits on GPU-a", "second waits on GPU-c"}


@pytest.mark.slow
def test_ctrl_c_leaves_no_process(swept):
    stopped = swept.stopped
    assert (stopped.exit, stopped.left, stopped.statuses) == (1, [], ["interrupted"] * 2) and len(stopped.children) >= 4
    assert "The same command continues" in stopped.error and "Traceback" not in stopped.error


@pytest.mark.slow
def test_a_killed_sweep_takes_its_runs_with_it(swept):
    assert (swept.killed.left, swept.killed.statuses) == ([], ["interrupted"] * 2) and len(swept.killed.children) >= 4


@pytest.mark.slow
def test_a_failed_run_is_named_and_the_rest_are_reported(swept):
    assert swept.again.returncode == 1 and "1 of 2 runs failed" in swept.again.stderr, swept.again.stderr
    shown = json.loads(swept.again.stdout)
    assert shown["failures"] == {"method-first": "ZeroDivisionError: a fault in the plug-in"}
    assert [group["label"] for group in shown["report"]["comparisons"][0]["groups"]] == ["second"]


@pytest.mark.slow
def test_the_same_command_continues_in_the_same_folder(swept):
    cells = nbformat.read(swept.folder / "method-second" / "notebook.ipynb", 4).cells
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
    with (
        mock.patch("clagent.cli.sweep._Process", side_effect=AssertionError),
        mock.patch("clagent.report.write.charts"),
    ):
        assert main(words) == 0 and "of which 2 finished earlier" in capsys.readouterr().err
    assert main([*words, "lora.rank=2"]) == 2 and "holds a run with another lora.rank" in capsys.readouterr().err


@pytest.mark.slow
def test_slurm_gets_its_options_and_a_job_at_its_time_limit_goes_on(blank, small, tmp_path, monkeypatch, capsys):
    """submitit's local executor runs the job, and the test sends it the signal that comes before a time limit."""
    words = [*small, "tasks=[MiniBandit]", "steps_per_task=40", "test_freq=0", "trainer.general_tokens=0"]
    executor, metrics = submitit.LocalExecutor(tmp_path / "logs"), tmp_path / "run" / "metrics.jsonl"
    executor.update_parameters(timeout_min=20)
    jobs, submit, scripts = [], executor.submit_array, []

    def interrupted(commands):
        jobs.extend(submit(commands))
        while not (metrics.exists() and '"step": 2' in metrics.read_text()):
            assert not jobs[0].done(), jobs[0].stderr()
            time.sleep(0.05)
        for process in psutil.Process(int(jobs[0].job_id)).children(recursive=True):
            process.send_signal(signal.SIGUSR2)
        return jobs

    def local(logs, options):
        with mock.patch("shutil.which", return_value="srun"):
            scripts.append(slurm_executor(logs, options)._make_submission_file_text("command", ""))
        return executor

    monkeypatch.setattr(executor, "submit_array", interrupted)
    monkeypatch.setattr("clagent.cli.sweep.slurm_executor", local)
    options = "--slurm", "time=1:00:00", "--slurm", "gpus-per-node=4"
    assert not main(["sweep", str(blank), *words, *options, "--out", str(tmp_path)]), capsys.readouterr().err
    assert {"#SBATCH --time=1:00:00", "#SBATCH --gpus-per-node=4", "#SBATCH --nodes=1"} <= set(scripts[0].split("\n"))
    assert "Interrupted." in jobs[0].stderr()
    run = clagent.load_run(tmp_path / "run")
    assert run.finished and [row["step"] for row in run.rows()] == list(range(41))


def test_a_preempted_job_leaves_no_result_since_slurm_may_queue_it_again():
    script = "import os, time; time.sleep(1); os.kill(os.getppid(), 15); time.sleep(60)"
    with pytest.raises(SystemExit):
        Command([sys.executable, "-c", script], {})()
