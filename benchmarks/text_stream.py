"""Four text classification tasks in three orders, learned from their labels. It needs CLAGENT_TEST_DATA.

Testing after every stage would take longer than the training, so only the last checkpoint gets the whole test.
"""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

from learning import finish
from tables import Rows, main

import clagent

# O-LoRA's three orders, with SST-2 in the place of Yahoo Answers
ORDERS = ["DBpedia,Amazon,SST2,AGNews", "DBpedia,Amazon,AGNews,SST2", "SST2,Amazon,AGNews,DBpedia"]
METHODS = ["baseline", "ella", "projection", "olora", "routed", "mix"]


def stream(order: str) -> list[str]:
    words = ["text_stream", f"tasks=[{order}]", "es_manager.test.env_groups=1", "trainer.general_tokens=0"]
    for tag in order.split(","):
        stem = Path(os.environ["CLAGENT_TEST_DATA"], "text_stream", tag.lower())
        train, test = (json.dumps(f"{stem}_{part}.json") for part in ("train", "test"))
        settings = f"path:{train},test_path:{test},max_question_chars:300"
        words.append(f"custom_envs.{tag}={{env_type:Table,env_config:{{{settings}}}}}")
    return words


def final_scores(runs: Path, method: str, order: int) -> Rows:
    """Each order has a seed of its own. `frozen` is the untrained model."""
    folder = runs / f"text_{method}_{order}"
    if not (kept := folder / "final.json").exists():
        finish(folder, [*stream(ORDERS[order - 1]), f"method={method}", f"seed={order - 1}"])
        kept.write_text(json.dumps(clagent.evaluate(folder, ["es_manager.test.env_groups=200"])))
    found = json.loads(kept.read_text())
    rows = {method: found["success"]} | ({"random": found["random"]} if method == "frozen" else {})
    return [
        {"method": name, "order": order, **dict(zip(found["tasks"], scores, strict=True)), "average": fmean(scores)}
        for name, scores in rows.items()
    ]


def text_stream(runs: Path) -> Rows:
    jobs = [("frozen", 1), *((method, order) for order in (1, 2, 3) for method in METHODS)]
    with ProcessPoolExecutor(2) as pool:
        started = [pool.submit(final_scores, runs, *job) for job in jobs]
    return [row for future in started for row in future.result()]


if __name__ == "__main__":
    main(__doc__, text_stream)
