"""What a run would get silently wrong if it were careless: leaks of test prompts, reply modes, flags and hooks."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import clagent
from clagent.rl.learner import LocalLearner
from clagent.stream.load import describe_scores


@pytest.fixture(scope="module", autouse=True)
def games(toys):
    @clagent.register_env("Corridor")
    class Corridor(clagent.Env):
        """Each episode passes through the starts of the next three problems."""

        max_actions = 4

        def reset(self, seed=None):
            self.room, self.left = seed % 60, 4
            return f"room {self.room};", {}

        def actions(self):
            return ["Up", "Down"]

        def solve(self):
            return ["Up"] * self.left

        def step(self, action):
            self.room, self.left = (self.room + 1) % 60, self.left - 1
            return f"room {self.room};", float(action == "Up"), not self.left, {"success": not self.left}

    @clagent.register_env("Essay")
    class Essay(clagent.Env):
        max_actions = 1

        def reset(self, seed=None):
            return f"topic {seed % 50}", {}

        def step(self, action):
            return "", 0.0, True, {"success": False}


def episodes(run, name):
    return [json.loads(line) for line in (run.folder / "episodes" / f"{name}.jsonl").read_text().splitlines()]


def starts_of_tests(run):
    return {episode["turns"][0]["observation"] for episode in episodes(run, "test_0")}


CORRIDOR = "tasks=[Corridor]", "es_manager={train:{env_groups:16},test:{env_groups:6}}", "memory=current"


@pytest.mark.parametrize("objective", ["rl", "sft", "distill"])
def test_a_test_prompt_in_mid_episode_reaches_no_gradient_and_no_method(train, monkeypatch, objective):
    learned, stored, optimise = [], [], LocalLearner.optimise

    def watched(self, batches, lr):
        learned.extend(self.policy.chat.decode(example.sample.prompt) for batch in batches for example in batch)
        return optimise(self, batches, lr)

    monkeypatch.setattr(LocalLearner, "optimise", watched)
    monkeypatch.setattr(clagent.BaseCLMethod, "on_rollout", lambda self, tag, played: stored.extend(played))
    run = train(*CORRIDOR, f"objective={objective}")
    starts = starts_of_tests(run)
    assert starts & {turn["observation"] for episode in episodes(run, "train_2") for turn in episode["turns"]}
    assert learned and not [prompt for prompt in learned for start in starts if start in prompt]
    assert stored and not starts & {turn.observation for episode in stored for turn in episode.turns}
    assert run.rows()[2]["train/held_out_turns"] > 0


@pytest.mark.parametrize("memory", ["replay", "graph"])
def test_nor_a_memory(train, memory):
    run = train(*CORRIDOR, "method=frozen", f"memory={memory}", "val_frequency=1")
    kept = (run.folder / "checkpoints/global_step_2/actor/state.json").read_text()
    kept += "".join(path.read_text() for path in run.folder.glob("memory/**/*.jsonl"))
    assert "room " in kept and not [start for start in starts_of_tests(run) if start in kept]


def test_the_reply_mode_belongs_to_the_task(train):
    words = "agent_proxy.reply_mode=auto", "actor_rollout_ref.rollout.response_length=4", "tasks=[Colours]"
    alone, beside = train(*words), train(*words, "eval_tasks=[Essay]")
    assert (alone.results["reply_mode"], beside.results["reply_mode"]) == ("choice", "mixed")
    assert [row[0] for row in beside.results["success"]] == [row[0] for row in alone.results["success"]]
    assert alone.results["success"][-1][0] > 0
    assert clagent.evaluate(alone.folder, ["eval_tasks=[Essay]"])["success"] == beside.results["success"][-1]


def test_a_stored_run_keeps_the_free_replies_that_it_was_trained_on(train):
    words = "actor_rollout_ref.rollout.response_length=4", "tasks=[Colours]", "eval_tasks=[Essay]"
    run = train(*words, "agent_proxy.reply_mode=auto")
    (run.folder / "results.json").write_text(json.dumps(run.results | {"reply_mode": "free"}))  # as 0.1.0 wrote it
    assert clagent.evaluate(run.folder)["reply_mode"] == "free"


@pytest.mark.parametrize("flag", [float("nan"), 0.1, "False", np.float32("nan")], ids=repr)
def test_a_success_that_is_not_true_or_false_is_no_win(train, monkeypatch, flag):
    monkeypatch.setattr(type(clagent.make_env("Colours")), "step", lambda *_: ("", 0.0, True, {"success": flag}))
    with pytest.raises(clagent.RunError, match="has to be True or False"):
        train("tasks=[Colours]")


def test_an_environments_keywords_are_its_settings(toys):
    @clagent.register_env("Hinted")
    class Hinted(type(clagent.make_env("Colours"))):
        def __init__(self, hint=True):
            self.hint = hint

    assert clagent.make_env("Hinted").hint is True and clagent.make_env("Hinted", hint=False).hint is False
    with pytest.raises(clagent.InputError, match="hint"):
        clagent.make_env("Hinted", hnit=False)


def test_a_misspelt_hook_is_refused(toys):
    with pytest.raises(clagent.InputError, match="on_task_end"):

        @clagent.register_cl_method("misspelt")
        class Misspelt(clagent.BaseCLMethod):
            def on_task_ended(self, task_idx, task_name, checkpoint_path):
                raise AssertionError


def test_weights_changed_at_a_tasks_end_are_tested_and_saved(train):
    @clagent.register_cl_method("erase")
    class Erase(clagent.BaseCLMethod):
        def on_task_end(self, task_idx, task_name, checkpoint_path):
            with torch.no_grad():
                for weight in self.adapters.trainable().values():
                    weight.zero_()

    words = "tasks=[Colours]", "steps_per_task=25", "test_freq=0", "es_manager.test.env_groups=16"
    words += "es_manager.train.env_groups=8", "actor_rollout_ref.actor.entropy_coeff=0.3"
    kept, erased = train(*words), train(*words, "method=erase")
    assert kept.results["success"][1] > erased.results["success"][1] == erased.results["success"][0]
    saved = load_file(erased.folder / "checkpoints/global_step_25/actor/stack.safetensors")
    assert not any(weight.any() for weight in saved.values())
    assert [row["step"] for row in erased.rows()] == list(range(26))


def test_a_context_is_whole_by_default_and_a_cut_is_in_the_summary(train):
    words = "tasks=[Tagged]", "memory=full"
    assert "max_model_len" not in repr(train(*words))
    with pytest.warns(clagent.ClagentWarning, match="lost their oldest turns"):
        cut = train(*words, "actor_rollout_ref.rollout.max_model_len=100")
    assert "Tagged: up to 100% of the test episodes lost their oldest turns" in repr(cut)
    scores = clagent.evaluate(cut.folder)
    assert "Tagged: up to 100% of the test episodes lost their oldest turns" in describe_scores(scores)
    assert "(trained on)" not in describe_scores(scores)
    assert "(trained on)" in describe_scores(scores | {"held_out": [False]})


def test_a_local_reply_that_is_cut_off_is_counted(train):
    words = "agent_proxy.reply_mode=auto", "actor_rollout_ref.rollout.response_length=2", "eval_tasks=[Essay]"
    run = train(*words, "tasks=[Colours]")
    choice, free = run.results["measures"][-1]
    assert "cut_short" not in choice and free["cut_short"] > 0.5
    assert "of the test episodes had a reply cut off at response_length" in repr(run)
