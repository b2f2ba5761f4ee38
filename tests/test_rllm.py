"""rLLM's own evaluation, from the checkout in CLAGENT_RLLM, finds our rollout and evaluator by their entry points."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from servers import chat, serving

import clagent

SCRIPT = """
import asyncio, json, sys
import uvicorn
from rllm.eval.agent_loader import load_agent
from rllm.eval.evaluator_loader import load_evaluator
from rllm.eval.runner import run_dataset
from rllm.types import Task
import clagent

plain = uvicorn.Config  # rLLM would have its gateway listen on every interface
uvicorn.Config = lambda app, **options: plain(app, **options | {"host": "127.0.0.1"})

sums = [{"question": f"{n} squared?", "answer": n * n} for n in range(30)]
clagent.register_agent("Squares", sums)(lambda model: clagent.build_agent(model, tools=["calculate"]))
found = {}
for tag in "Squares", "MiniFrozenLake":
    tasks = [Task(row["id"], row["question"], row) for row in clagent.rllm_tasks(tag, count=3)]
    evaluation = run_dataset(tasks, load_agent("clagent"), sys.argv[1], "big", evaluator=load_evaluator("clagent"))
    result, episodes = asyncio.run(evaluation)
    steps = [len(episode.trajectories[0].steps) for episode in episodes]
    found[tag] = [[item.is_correct, item.error, item.signals["turns"], n] for item, n in zip(result.items, steps)]
print(json.dumps(found))
"""


def model(request):
    last = request.body["messages"][-1]["content"]
    if "squared" in last:
        return chat(clagent.tool_call("calculate", expression=f"{last.split()[0]} ^ 2"))
    return chat(
        last.removeprefix("<tool_response>").removesuffix("</tool_response>") if "<tool_" in last else "No idea."
    )


@pytest.mark.skipif(not os.environ.get("CLAGENT_RLLM"), reason="set CLAGENT_RLLM to a checkout of rLLM")
def test_rllm_evaluates_an_agent_and_an_environment(tmp_path):
    checkout = Path(os.environ["CLAGENT_RLLM"])
    paths = [checkout, checkout / "rllm-model-gateway" / "src", os.environ["PYTHONPATH"]]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "RLLM_HOME": str(tmp_path)}
    with serving(model) as server:
        command = [sys.executable, "-c", SCRIPT, f"{server.url}/v1"]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["Squares"] == [[True, None, 2, 2]] * 3
    assert [row[:2] for row in found["MiniFrozenLake"]] == [[False, None]] * 3
    assert all(turns == steps > 1 for _, _, turns, steps in found["MiniFrozenLake"])
