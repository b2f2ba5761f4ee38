"""How a step's time and memory grow with its episodes. Run it on an idle machine."""

from pathlib import Path

from tables import Rows, main

from clagent.runs.bench import time_alone


def growth(runs: Path) -> Rows:
    rows = [time_alone("bandit", [f"es_manager.train.env_groups={groups}"]) for groups in (8, 80)]
    return [{key: row[key] for key in ("episodes", "distinct_tokens", "seconds", "peak_gb")} for row in rows]


if __name__ == "__main__":
    main(__doc__, growth)
