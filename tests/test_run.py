"""`clagent run` and papermill as a user starts them, each with a real kernel."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

import clagent
from clagent.api.run import new_job

GUARD = """
import os, sys, traceback

def audit(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        host = args[1][0] if isinstance(args[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = args[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        note(f"blocked {event} {host}")
        traceback.print_stack()
        os._exit(3)  # on an exception, a library might try again for minutes

def note(line):
    with open(os.environ["GUARD_LOG"], "a") as log:
        print(line, file=log)

sys.addaudithook(audit)
note("guarding " + ("the kernel" if "ipykernel" in sys.orig_argv else "another process"))
"""
ODD = "mes essais é {0} {x"


@pytest.fixture(scope="module")
def finished(cli, blank, small, toys, tmp_path_factory):
    """One run, online but guarded, in an oddly named folder that settings.ini chooses."""
    home, guard = tmp_path_factory.mktemp("home") / ODD, tmp_path_factory.mktemp("guard")
    home.mkdir()
    (home / "settings.ini").write_text(f"[clagent]\nruns_dir = {ODD}\nthreads = 7\n", encoding="utf-8")
    (guard / "sitecustomize.py").write_text(GUARD)
    env = dict.fromkeys(name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy"))
    env |= {"PYTHONPATH": f"{guard}{os.pathsep}{os.environ['PYTHONPATH']}", "GUARD_LOG": guard / "log"}
    words = [f"plugins=[{toys}]", "tasks=[Hopeless,Colours]", "eval_tasks=[MiniBandit]", "method=olora"]
    words += ["steps_per_task={Hopeless:6,Colours:30}", "es_manager.train.env_groups=8", "system.threads=1"]
    done = cli("run", blank, *small, *words, "es_manager.test.env_groups=12", cwd=home, env=env)
    assert done.returncode == 0, done.stderr
    (folder,) = (home / ODD).iterdir()
    log = (guard / "log").read_text().splitlines()
    return SimpleNamespace(run=clagent.load_run(folder), folder=folder, out=done.stdout, err=done.stderr, log=log)


def outputs(path):
    """Everything that the notebook shows, once it is known to have run to its end."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells)
    shown = [output for cell in cells for output in cell.outputs]
    assert not [output for output in shown if output.output_type == "error"]
    return [output.get("data") or {output.name: output.text} for output in shown]


def test_a_tiny_model_learns(finished):
    results = finished.run.results
    assert results["success"][0][1] < 0.75 and results["success"][2][1] >= 0.9
    assert results["random"][1] == pytest.approx(0.5, abs=0.1) and all(results["held_out"])


def test_the_run_folder_keeps_the_contract(finished):
    folder, results = finished.folder, finished.run.results
    assert (results["format"], results["status"], results["steps"]) == (1, "complete", [0, 6, 36])
    assert results["tasks"] == ["Hopeless", "Colours", "MiniBandit"]
    assert [len(row) for row in [*results["success"], results["random"]]] == [3] * 4
    assert results["final_average"] == results["success"][2][1] / 2
    assert results["forgetting"] == results["backward_transfer"] == 0
    assert results["forward_transfer"] == results["success"][1][1] - results["success"][0][1]
    assert list(finished.run.metrics["step"]) == list(range(37))
    assert (folder / "figures" / "run.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["global_step_36", "global_step_6"]
    for checkpoint in (folder / "checkpoints").iterdir():
        assert {path.name for path in checkpoint.iterdir()} == {"actor", "critic", "metadata.json"}
        assert {path.suffix for path in checkpoint.rglob("*.*")} == {".json", ".safetensors"}
    episodes = map(json.loads, (folder / "episodes" / "test_36.jsonl").read_text().splitlines())
    won = [episode["success"] for episode in episodes if episode["task"] == "Colours"]
    assert sum(won) / len(won) == results["success"][2][1]


def test_the_executed_notebook_has_the_table_and_the_figure_and_no_stuck_progress_bar(finished):
    shown = outputs(finished.folder / "notebook.ipynb")
    assert any("image/png" in output for output in shown) and "after Colours" in str(shown)
    assert "Loading weights" not in str(shown)


def test_the_terminal_shows_progress_warnings_the_table_and_the_notebook(finished):
    assert "step 36/36" in finished.err and " left" in finished.err and "Traceback" not in finished.err
    assert finished.err.count("Warning: Step 5: Hopeless has given no learning signal") == 1
    assert all(text in finished.out for text in ("random policy", "untrained", "after Colours"))
    assert str(finished.folder / "notebook.ipynb") in finished.out


def test_the_command_line_overrides_settings_ini(finished):
    assert finished.run.config.system.runs_dir == ODD and finished.run.results["host"]["threads"] == 1


def test_a_local_model_needs_no_connection(finished):
    assert set(finished.log) == {"guarding the kernel", "guarding another process"}


def test_json_output_is_one_value(finished, cli):
    done = cli("resume", finished.folder, "--json")
    assert json.loads(done.stdout) == finished.run.results | {"folder": str(finished.folder)}


def test_plain_papermill_executes_the_experiment(blank, small, tmp_path):
    notebook = Path(__file__).parents[1] / "nbs" / "experiments" / "continual_learning.ipynb"
    parameters = {"preset": blank, "overrides": " ".join([*small, "tasks=[MiniBandit]", "seed=3"]), "out": "run"}
    words = [word for pair in parameters.items() for word in ("-p", *pair)]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-m", "papermill", notebook, "out.ipynb", "-k", "python3", *words]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    run, shown = clagent.load_run(tmp_path / "run"), outputs(tmp_path / "out.ipynb")
    assert run.results["status"] == "complete" and run.config.seed == 3
    assert "step 2/2" in str(shown) and sum("image/png" in output for output in shown) == 2  # the live one, the last


def test_a_warning_that_a_plugin_gives_as_it_loads_is_shown(blank, small, tmp_path):
    plugin = tmp_path / "warns.py"
    plugin.write_text("import warnings, clagent\nwarnings.warn('From the plug-in', clagent.ClagentWarning)\n")
    with pytest.warns(clagent.ClagentWarning, match="From the plug-in"):
        new_job(blank, [*small, "tasks=[MiniBandit]", f"plugins=['{plugin}']"])
