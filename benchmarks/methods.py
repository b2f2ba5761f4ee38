"""Self-distillation on ConflictA, with the student beside its teacher; and what routing costs among ten houses."""

import time
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median
from typing import cast

from experiments import experiments
from learning import finish
from tables import Rows, main

import clagent
from clagent.continual.routing import routes
from clagent.eval.scores import Score, evaluate
from clagent.rl.demonstrations import Demonstration
from clagent.rl.distill import shown_to
from clagent.rl.rollout import Move, RunningEpisode
from clagent.runs.checkpoint_paths import find_checkpoint
from clagent.stream.agent import Agent
from clagent.stream.load import load_agent, stored_plan
from clagent.stream.loop import take_step

TASK = "ConflictA"
WORDS = ["conflict", f"tasks=[{TASK}]", "objective=distill", "steps_per_task=30", "sft={env_groups:12,lr:0.001}"]
WORDS += ["test_freq=10", "trainer.general_tokens=0"]
TEACHERS = {"demonstration": [], "recalled": ["memory=replay"]}


def teacher_score(folder: Path) -> Score:
    """The test score of the model with no adapters and the teacher's prompt, with the memory as the run left it."""
    run, checkpoint = find_checkpoint(folder)
    plan = stored_plan(run, {})[0]
    with closing(cast(Agent, load_agent(plan, checkpoint)[0])) as agent, agent.learner.policy.adapters.only([]):
        student = agent.player(plan.config.actor_rollout_ref.rollout.val_kwargs)

        def with_demonstration(batch: list[RunningEpisode]) -> list[Move | None]:
            teachers = (shown_to(student, running, Demonstration(running.env.best_plans(1))) for running in batch)
            return [teacher([running])[0] for teacher, running in zip(teachers, batch, strict=True)]

        teacher = replace(student, memory=agent.memory) if plan.distills_memory else with_demonstration
        return evaluate(teacher, plan.tasks[TASK], "test", plan.config.es_manager.test)


def distill(runs: Path) -> Rows:
    rows = []
    for name, words in TEACHERS.items():
        finish(folder := runs / f"distill_{name}", [*WORDS, *words])
        results = clagent.load_run(folder).results
        teacher = teacher_score(folder)
        low, high = results["intervals"][1][0]
        rows.append(
            {"context": name, "random": results["random"][0], "untrained": results["success"][0][0]}
            | {"teacher": teacher.success, "student": results["success"][1][0], "low": low, "high": high}
            | {"teacher_tokens": teacher.measures["peak_tokens"]}
            | {"student_tokens": results["measures"][1][0]["peak_tokens"]}
        )
    return rows


def routing(runs: Path) -> Rows:
    """Training is not routed. This is what it would cost to route as many problems as a step has."""
    finish(folder := runs / "houses_routed_0", experiments()["houses"]["houses_routed_0"])
    run, checkpoint = find_checkpoint(folder)
    plan = stored_plan(run, {})[0]
    routed, stepped = [], []
    with closing(load_agent(plan, checkpoint)[0]) as agent:
        for step, tag in enumerate(plan.tasks, 1):
            openings = list(islice(agent.openings(tag), plan.config.es_manager.train.env_groups))
            start = time.process_time()
            routes(plan.method, openings)
            routed.append((middle := time.process_time()) - start)
            take_step(agent, tag, step)
            stepped.append(time.process_time() - middle)
    return [{"routing_s": median(routed), "step_s": median(stepped), "share": median(routed) / median(stepped)}]


if __name__ == "__main__":
    main(__doc__, distill, routing)
