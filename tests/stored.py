"""Reads a run's adapters from its files."""

from safetensors.torch import load_file

from clagent.runs.shared_adapters import shared_files


def stack(run, step):
    folder = run.folder / "checkpoints" / f"global_step_{step}"
    files = shared_files(folder) or [folder / "actor" / "stack.safetensors"]
    return {key: weight for file in files for key, weight in load_file(file).items()}
