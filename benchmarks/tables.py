"""What the scripts beside this one share: each experiment is a function that returns the rows of its table."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from clagent.config.load import load_config

Rows = list[dict[str, Any]]


def main(description: str, *experiments: Callable[[Path], Rows]) -> None:
    """Run the experiments that the command line names, or all, and write each one's table under `figures_dir`."""
    known, system = {experiment.__name__: experiment for experiment in experiments}, load_config().system
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}")
    if stray := set(names := parser.parse_args().names) - set(known):
        parser.error(f"no such experiment here: {', '.join(stray)}")
    Path(system.figures_dir).mkdir(parents=True, exist_ok=True)
    for name in names or known:
        table = pd.DataFrame(known[name](Path(system.runs_dir, "reproduce"))).round(3)
        table.to_csv(Path(system.figures_dir, f"{name}.csv"), index=False)
        print(table.to_string(index=False))
