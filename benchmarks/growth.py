"""How a step's time and memory grow with its episodes. Run it on an idle machine."""

from pathlib import Path

from tables import Rows, main

from clagent.speed.command import WORKLOADS, time_in_subprocess, workload_config

SIZES = {"bandit": (8, 16), "sokoban": (1, 8)}  # groups, and episodes in each, of the smaller step


def growth(runs: Path) -> Rows:
    rows = []
    for work, (groups, size) in SIZES.items():
        for times in 1, 10:
            config = workload_config(work, [f"es_manager.train={{env_groups:{times * groups},group_size:{size}}}"])
            rows.append({"work": work} | time_in_subprocess("ours", config, WORKLOADS[work].steps))
    return [{key: row[key] for key in ("work", "episodes", "distinct_tokens", "seconds", "peak_gb")} for row in rows]


if __name__ == "__main__":
    main(__doc__, growth)
