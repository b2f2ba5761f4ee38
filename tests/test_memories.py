"""Memories in whole runs: the shift of a choice, combinations, and a world that changes."""

from contextlib import closing
from operator import eq, gt, lt

import pytest

import clagent
from clagent.config.agents import Tools
from clagent.config.load import load_config
from clagent.core.records import Episode, Turn
from clagent.rl.learner import LocalLearner
from clagent.rl.logprobs import forward
from clagent.rl.step import training_episodes
from clagent.stream.agent import Agent
from clagent.stream.loop import take_step
from clagent.stream.plan import make_plan
from clagent.tools.registry import TOOLS

QUICK = "trainer={general_tokens:0,test_freq:0,val_before_train:false}"


def played(*moves):
    """An episode of (situation, action, reward)."""
    turns = [Turn(situation, situation, action, (action,), reward) for situation, action, reward in moves]
    return Episode("Doors", 0, 0, turns, success=turns[-1].reward > 0)


@pytest.mark.parametrize(
    ("setting", "situation", "relation"),
    [
        ({"strength": 3}, "A red door.", gt),
        ({"neighbours": 1}, "A red door.", lt),
        ({"gamma": 0.5}, "A long hall.", gt),
        ({"gamma": 0.5}, "A red door.", lambda old, new: new == pytest.approx(old, rel=1e-3)),
        ({"embedder": None}, "Lengthy corridors", gt),
        ({"capacity": 3}, "A red door.", eq),
    ],
)
def test_a_key_of_the_episodic_memory(minilm, setting, situation, relation):
    def shift(**settings):
        memory = clagent.make_memory("episodic", **settings)
        memory.update([played(("A long hall.", "Go", 0), ("A red door.", "Go", 1)), played(("A red gate.", "Go", 0))])
        return memory.action_shifts(situation, ["Go"])["Go"]

    assert relation(shift(), shift(**setting))


@pytest.mark.parametrize("words", [(), ("agent_proxy.thought_tokens=3", "actor_rollout_ref.rollout.temperature=2")])
def test_the_learner_has_the_log_probabilities_of_a_shifted_choice(blank, small, words):
    config = load_config(blank, [*small, "tasks=[ConflictA]", "memory=episodic", "episodic.strength=2", *words])
    with closing(Agent(make_plan(config))) as agent:
        agent.plan.method.on_task_start(0, "ConflictA")
        agent.start_task()
        episodes, _ = take_step(agent, "ConflictA", 1)
        agent.memory.update(episodes)
        task = agent.plan.tasks["ConflictA"]
        with agent.training_player("ConflictA", 1) as player:
            again = training_episodes(player, task, config, 1)
        samples = [turn.sample for episode in again for turn in episode.turns]
        drawn = [sample.logprobs[place] for sample in samples for place in sample.decisions]
        found = forward(agent.learner.policy, samples).logprobs_and_entropy(entropy_grad=False)[0]
        assert all(sample.shifts for sample in samples) and found.tolist() == pytest.approx(drawn, abs=1e-4)


def test_the_episodic_memory_teaches_a_model_that_cannot_read(train):
    words = "tasks=[ConflictA,ConflictB]", "method=frozen", "steps_per_task=6", "es_manager.train.env_groups=16"
    run = train(*words, "es_manager.test.env_groups=32", "memory=episodic", QUICK)
    assert min(run.results["success"][-1]) >= 0.8 > min(run.results["success"][0])
    assert clagent.evaluate(run.folder)["success"] == run.results["success"][-1]


def test_a_storing_method_keeps_the_weights_own_policy(train):
    run = train("method=rehearsal", "memory=episodic+graph", QUICK)
    assert {"cl/rehearsal_loss", "train/situations", "train/facts"} <= run.rows()[-1].keys()
    assert clagent.evaluate(run.folder)["success"] == run.results["success"][-1]


@pytest.mark.parametrize("memory", ["replay", "graph"])
def test_a_warm_start_shows_its_demonstrations_with_what_the_memory_recalls(train, monkeypatch, memory):
    shown, optimise = [], LocalLearner.optimise

    def watched(self, batches, lr):
        shown.append(["From a won episode" in self.policy.chat.decode(one.sample.prompt) for one in batches[0]])
        return optimise(self, batches, lr)

    monkeypatch.setattr(LocalLearner, "optimise", watched)
    train("tasks=[ConflictA]", "method=frozen", f"memory={memory}", "warm_start={steps:2,env_groups:3}", QUICK)
    assert shown == [[False] * 3, [True] * 3]


def test_a_memory_that_steers_choices_cannot_be_distilled(train):
    with pytest.raises(clagent.InputError, match="steers choices"):
        train("tasks=[ConflictA]", "objective=distill", "memory=episodic")


def test_free_replies_are_not_steered_and_the_user_is_told(blank, small):
    with pytest.warns(clagent.ClagentWarning, match="steers only choice replies"):
        make_plan(load_config(blank, [*small, "tasks=[ConflictA]", "memory=episodic", "agent_proxy.reply_mode=free"]))


def test_documents_are_found_by_meaning_on_request(minilm, tmp_path):
    (tmp_path / "visit.txt").write_text("The doctor came at noon.")
    (tmp_path / "socks.txt").write_text("Wool socks are warm.")
    by_words, hybrid = (TOOLS["search"](Tools(documents=str(tmp_path), embedder=name)) for name in (None, str(minilm)))
    assert "doctor" in hybrid("physician") and "doctor" not in by_words("physician")
