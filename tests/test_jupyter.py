"""What a user does in a notebook, in a real kernel."""

import re
import shutil
import sys
from types import SimpleNamespace

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

TASK = """
@clagent.register_env("Parity")
class Parity(clagent.Env):
    instruction, max_actions = "Even or odd?", 1

    def reset(self, seed=None):
        self.number = (seed or 0) % 100
        return str(self.number), {}

    def actions(self):
        return ["even", "odd"]

    def step(self, action):
        won = action == self.actions()[self.number % 2]
        return "", float(won), True, {"success": won}
"""


class OwnKernel(KernelManager):
    kernel_spec = KernelSpec(argv=[sys.executable, "-P", "-m", "ipykernel", "-f", "{connection_file}"])


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, blank, small):
    """`run` executes a cell, and gives its error, what it printed and what it displayed."""
    manager, home = OwnKernel(ip="127.0.0.1"), tmp_path_factory.mktemp("lab")
    manager.start_kernel(cwd=home)
    client = manager.client()
    client.start_channels()

    def run(code, watch=lambda text: None):
        cell = SimpleNamespace(error="", printed="", shown=[])

        def keep(message):
            content = message["content"]
            cell.printed += content.get("text", "")
            cell.shown += [content["data"]] if "data" in content else []
            cell.error += f"{content['ename']}: {content['evalue']}" if "ename" in content else ""
            watch(content.get("text", ""))

        client.execute_interactive(code, timeout=600, output_hook=keep, stop_on_error=False)
        return cell

    try:
        client.wait_for_ready(120)
        words = [*small, "test_freq=0", "trainer.general_tokens=0"]
        assert not run(f"import clagent, os, sys\nblank, small = {str(blank)!r}, {words!r}").error
        yield SimpleNamespace(run=run, home=home, interrupt=manager.interrupt_kernel)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def resumed(kernel):
    """The first run of the kernel, stopped in the middle of PyTorch's import."""

    def stop(text):
        if "half way" in text:
            kernel.interrupt()

    kernel.run(
        "import time\n"
        "def announce(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'torch.nn':\n"
        "        print('half way', flush=True)\n"
        "        time.sleep(1)\n"
        "sys.addaudithook(announce)"
    )
    stopped = kernel.run("clagent.train(blank, [*small, 'tasks=[MiniBandit]', 'warm_start.steps=9'], 'first')", stop)
    return stopped, kernel.run("run = clagent.resume(clagent.load_run('first'))\nrun")


def test_a_stop_during_the_imports_leaves_the_kernel_sound(resumed):
    stopped, again = resumed
    assert stopped.error.startswith("KeyboardInterrupt") and not again.error


def test_progress_follows_a_warm_start_and_ends_on_the_last_step(resumed):
    *progress, result = resumed[1].shown
    lines = [each["text/plain"] for each in progress if "image/png" not in each]
    assert any(line.startswith("Warm start, step") for line in lines) and lines[-1].startswith("step 2/2")
    assert "image/png" in progress[-1]
    assert "<table" in result["text/html"] and "Folder: first" in result["text/html"]


def test_a_task_that_crashed_is_mended_and_trains_in_the_same_folder(kernel, resumed):
    train = "clagent.train(blank, [*small, 'tasks=[Parity]'], 'mended')"
    kernel.run(TASK.replace("self.number % 2]", "self.number]"))
    assert kernel.run(train).error.startswith("IndexError")
    assert "Error: IndexError" in kernel.run("clagent.load_run('mended')").shown[0]["text/html"]
    found = kernel.run("clagent.check_env('Parity')").error
    assert "Line 13 of its cell: won = action == self.actions()[self.number]" in found

    shutil.copytree(kernel.home / "mended", kernel.home / "unknown")
    kernel.run("clagent.envs.registry.ENVS._entries.pop('Parity')")
    before = (kernel.home / "unknown/results.json").read_text()
    assert "Run the cell that defines it" in kernel.run("clagent.resume('unknown', overrides=['trust=true'])").error
    assert (kernel.home / "unknown/results.json").read_text() == before

    kernel.run(TASK)
    assert not kernel.run(train).error


@pytest.mark.parametrize(
    ("old", "new", "call", "cause"),
    [
        ('"success": won', '"success": False', "check_env('Parity')", r"Nothing can win.*\n  Line 12 of its cell"),
        (
            "        return str",
            "        self.instructions = 'Hm?'\n        return str",
            "check_env('Parity')",
            "Rename",
        ),
        ("number), {}", "number)", "train(blank, [*small, 'tasks=[Parity]'])", r"reset returned '0', not \(text, info"),
    ],
)
def test_a_slip_in_a_task_is_named(kernel, old, new, call, cause):
    kernel.run(TASK.replace(old, new).replace('"Even or odd?"', '""'))
    assert re.search(cause, kernel.run(f"clagent.{call}").error)


def test_a_warning_shows_the_users_line(kernel, resumed):
    cell = kernel.run("run = clagent.train(blank, [*small, 'tasks=[MiniBandit]', 'ray.workers=2'])")
    assert "ClagentWarning: ray has no effect" in cell.printed and "  run = clagent.train(" in cell.printed


@pytest.mark.slow
def test_a_runs_notebook_runs_again_where_it_lies(kernel, cli, blank, small, tmp_path):
    done = cli("run", blank, *small, "tasks=[MiniBandit]", "test_freq=0", "--out", "run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    cells = nbformat.read((tmp_path / "run").rename(tmp_path / "moved") / "notebook.ipynb", 4).cells
    assert cells[0].source.startswith("# Continual learning")
    kernel.run(f"os.chdir({str(tmp_path / 'moved')!r})")
    outputs = [kernel.run(cell.source) for cell in cells if cell.cell_type == "code"]
    kernel.run(f"os.chdir({str(kernel.home)!r})")
    assert not any(cell.error for cell in outputs)
    assert {"text/html", "image/png"} <= {kind for cell in outputs for each in cell.shown for kind in each}
