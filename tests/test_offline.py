"""With its models in the cache, and the Hub not switched off, nothing local tries to connect."""

import os
import shutil
import subprocess
import sys

from test_run import GUARD

EVERYTHING = """
import sys
from contextlib import closing

from strands import Agent

import clagent
from clagent.cli.main import main

preset, *words = sys.argv[1:]
tasks = [{"question": f"Door {n}?"} for n in range(60)]
register = clagent.register_agent("Doors", tasks, lambda _, said: float(said == "Up"), choices=lambda *_: ["Up", "No"])
register(lambda model: Agent(model=model))

run = clagent.train(preset, [*words, "tasks=[Doors]", "memory=mem0", "steps_per_task=1"], "run")
assert run.rows()[1]["train/memories"] > 0 and run.results["host"]["model_revision"]
for command in "eval run", "export run adapter", "report run":
    assert main(command.split()) == 0
with closing(clagent.strands_model("run", ["actor_rollout_ref.rollout.response_length=2"])) as model:
    assert Agent(model=model, callback_handler=None)("Door 1?").metrics.accumulated_usage["outputTokens"] > 0

clagent.train("graph", ["kg={graph:books.tsv,questions:[books.csv],tools:[],steps:1,frames:16,test_limit:2}"], "graph")
with closing(clagent.load_graph_agent("graph")) as agent:
    print(agent.ask("Who wrote Book 3?"))
"""


def test_training_memories_agents_and_reports_connect_nowhere(tiny, minilm, blank, small, tmp_path):
    cache, revision = tmp_path / "hf" / "hub", "0" * 40
    shutil.copytree(tiny, cache / "models--tests--tiny" / "snapshots" / revision)
    (cache / "models--tests--tiny" / "refs").mkdir()
    (cache / "models--tests--tiny" / "refs" / "main").write_text(revision)
    (cache / minilm.parents[1].name).symlink_to(minilm.parents[1])
    (tmp_path / "books.tsv").write_text("".join(f"Book {n}\tauthor\tWriter {n}\n" for n in range(30)))
    (tmp_path / "books.csv").write_text(
        "question,answer\n" + "".join(f"Who wrote Book {n}?,Writer {n}\n" for n in range(30))
    )
    (tmp_path / "sitecustomize.py").write_text(GUARD)

    hidden = "HF_", "TRANSFORMERS_", "SENTENCE_TRANSFORMERS_", "MEM0_"
    env = {k: v for k, v in os.environ.items() if not k.startswith(hidden) and not k.lower().endswith("_proxy")}
    env |= {"HF_HOME": str(cache.parent), "GUARD_LOG": str(tmp_path / "log")}
    env["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{env['PYTHONPATH']}"
    command = [sys.executable, "-c", EVERYTHING, blank, *small, "model_path=tests/tiny", "trainer.general_tokens=0"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert set((tmp_path / "log").read_text().splitlines()) == {"guarding another process"}
    assert '"tests/tiny"' in (tmp_path / "adapter" / "adapter_config.json").read_text()
