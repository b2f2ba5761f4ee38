"""A small Strands agent to train: it has to hand a sum to its calculator, and repeat the result."""

import random
from typing import Any

from strands import Agent, tool

import clagent
from clagent.tools.offline import calculate

FORMS = {
    "What is {a} times {b}?": "{a} * {b}",
    "Add {a} to {b}.": "{b} + {a}",
    "Take {a} away from {b}.": "{b} - {a}",
    "What is {a} less {b}?": "{a} - {b}",
}


def _task(rng: random.Random) -> dict[str, str]:
    question, a, b = rng.choice(list(FORMS)), rng.randrange(100, 1000), rng.randrange(100, 1000)
    expression = FORMS[question].format(a=a, b=b)
    return {"question": question.format(a=a, b=b), "expression": expression, "answer": calculate(expression)}


@clagent.register_agent(
    "Sums",
    [_task(random.Random(seed)) for seed in range(1000)],
    max_turns=2,
    solve=lambda task: [clagent.tool_call("calculate", expression=task["expression"]), task["answer"]],
)
def sums(model: Any) -> Agent:
    return Agent(model=model, tools=[tool(calculate)], system_prompt="Reply with the number alone.")
