"""The built package, installed beside this environment's libraries, and used with no checkout in sight."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

pytestmark = pytest.mark.wheel
ROOT = Path(__file__).resolve().parents[1]
# Python starts as if only the base install were there.
OPTIONAL = "ray vllm verl trl strands mem0 openai torchrl pyoxigraph gymnasium datasets fastcore"
BASE_ONLY = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL.split()}))"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in "clagent", "nbs/experiments":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "_modidx.py"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "."], cwd=source, check=True)
    return next(source.glob("*.whl"))


def test_it_holds_every_module_preset_and_experiment(wheel):
    wanted = {
        path.relative_to(ROOT).as_posix() for kind in ("py", "yaml") for path in ROOT.glob(f"clagent/**/*.{kind}")
    }
    wanted |= {f"clagent/experiments/{path.name}" for path in ROOT.glob("nbs/experiments/*.ipynb")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("clagent/")} == wanted - {"clagent/_modidx.py"}


def test_the_base_install_asks_for_no_back_end(wheel):
    with zipfile.ZipFile(wheel) as archive:
        metadata = message_from_bytes(archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA"))))
    base = tuple(line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line)
    assert base and not [line for line in base if line.startswith(("ray", "vllm", "verl", "strands", "mem0"))]


def test_it_runs_from_another_folder(wheel, small, tmp_path):
    home, work = tmp_path / "venv", tmp_path / "work"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install", "--quiet", "--no-deps", wheel]
    subprocess.run(pip, env=env, check=True)
    (packages,) = home.glob("lib/*/site-packages")
    # As a plain path, the libraries' folder does not bring the editable install with it.
    (packages / "libraries.pth").write_text(f"{site.getsitepackages()[0]}\nimport base_only\n")
    (packages / "base_only.py").write_text(BASE_ONLY)
    work.mkdir()

    def run(program, *words):
        done = subprocess.run([home / "bin" / program, *words], cwd=work, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    assert run("python", "-c", "import clagent; print(clagent.__file__)")[1].startswith(str(packages))
    status, out, error = run("clagent", "run", *small, "--json")
    assert status == 0, error
    results = json.loads(out)
    assert results["status"] == "complete" and results["host"]["git_commit"] is None
    assert Path(results["folder"], "notebook.ipynb").is_relative_to(work / "papermill_runs")
    status, _, error = run("clagent", "run", *small, "memory=mem0")
    assert status == 2 and ".[mem0]" in error
