"""Stages that learn from demonstrations, through the whole loop."""

import json
import math

import pytest
import torch
from stored import stack
from test_resume import assert_same, stop_at

import clagent

pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect")

GAMES = "tasks=[MiniBandit,MiniSokoban]", "sft={env_groups:4,lr:0.01}", "test_freq=0"


def episodes(run, name):
    return [json.loads(line) for line in (run.folder / "episodes" / f"{name}.jsonl").read_text().splitlines()]


def test_a_solver_teaches_its_game(train):
    words = "tasks=[MiniBandit]", "steps_per_task=40", "es_manager.test.env_groups=100", "test_freq=0"
    before, after = train(*words, "objective=sft", "sft.lr=0.01").results["success"]
    assert after[0] > before[0] + 0.2


def test_a_tables_answers_are_demonstrations(train, tmp_path):
    rows = "".join(f"{n} {cue},{way}\n" for n in range(60) for cue, way in (("left", "Up"), ("right", "Down")))
    (tmp_path / "ways.csv").write_text("question,answer\n" + rows)
    words = f"tasks=[{tmp_path / 'ways.csv'}]", "steps_per_task=40", "es_manager.test.env_groups=10", "test_freq=0"
    assert train(*words, "objective=sft", "sft.lr=0.01").results["success"][-1] == [1]


def test_a_runs_won_episodes_teach_a_task_that_has_no_solver(train):
    words = "tasks=[Colours]", "es_manager.test.env_groups=16", "test_freq=0"
    source = train(*words, "method=frozen", "save_freq=1", "es_manager.train.env_groups=16").folder
    run = train(*words, "objective=sft", f"sft={{source:{source},lr:0.01}}", "steps_per_task=30")
    assert run.results["success"][0][0] < 0.8 and run.results["success"][1] == [1]


def test_transcripts_are_learned_reply_by_reply(train, tmp_path):
    said = [("user", "red"), ("assistant", "<answer>Up</answer>"), ("user", "blue"), ("assistant", "Down")]
    messages = [{"role": role, "content": text} for role, text in said]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    words = "objective=sft", f"sft={{source:{tmp_path / 'chats.jsonl'},lr:0.01}}", "steps_per_task=10", "test_freq=0"
    first, *_, last = train("tasks=[Colours]", *words).rows()[1:]
    assert first["sft/turns"] == 2 and last["sft/loss"] < first["sft/loss"] - 0.1


def test_equally_good_moves_all_count(train, toys):
    @clagent.register_env("Either")
    class Either(clagent.Env):
        max_actions = 1

        def reset(self, seed=None):
            return str(seed % 100), {}

        def actions(self):
            return ["Up", "Down"]

        def best_plans(self, length):
            return [["Up"], ["Down"]]

        def step(self, action):
            return "", 1.0, True, {"success": True}

    loss = train("tasks=[Either]", "objective=sft").rows()[1]["sft/loss"]
    assert loss == pytest.approx(0, abs=1e-5) and not math.isnan(loss)


def test_the_solver_labels_the_states_that_the_model_reaches(train):
    words = "tasks=[MiniSokoban]", "objective=sft", "sft.env_groups=16"
    shown, played = (train(*words, f"sft.model_share={share}") for share in (0, 1))
    assert all(episode["success"] for episode in episodes(shown, "train_2"))
    assert not all(episode["success"] for episode in episodes(played, "train_2"))
    assert played.rows()[1]["sft/turns"] > 0 and played.rows()[1]["train/success"] < 1


def test_the_model_thinks_for_itself_at_test_time(train):
    run = train("tasks=[MiniSokoban]", "objective=sft", "agent_proxy.thought_tokens=24", "memory=current")
    assert all(episode["turns"][0]["reply"].startswith("<think>Push") for episode in episodes(run, "train_2"))
    for turn in (turn for episode in episodes(run, "test_0") for turn in episode["turns"]):
        assert turn["reply"].startswith("<think>") and "<think>Push" not in turn["prompt"] + turn["reply"]
        assert turn["valid"] and turn["reply"].count("</think>") == 1


@pytest.mark.parametrize(("method", "term"), [("olora", "ortho"), ("ewc", "ewc"), ("rehearsal", "rehearsal")])
def test_a_methods_penalty_acts_on_imitation(train, method, term):
    off, on = (
        train(*GAMES, "objective=sft", f"method={method}", f"continual_learning.method.lambda_{term}={weight}")
        for weight in (0, 100)
    )
    assert on.rows()[-1][f"cl/{term}_loss"] > 0
    assert any(not torch.equal(weight, stack(off, 4)[name]) for name, weight in stack(on, 4).items())


def test_demonstrations_fill_a_memory(train):
    run = train(*GAMES, "objective=sft", "method=replay", "val_frequency=1")
    assert (
        run.rows()[-1]["train/buffer_size"] > 0
        and "From a won episode" in episodes(run, "test_4")[0]["turns"][0]["prompt"]
    )
    assert not any(weight.any() for key, weight in stack(run, 4).items() if "lora_B" in key)


def test_each_stage_imitates_and_then_learns_from_reward_and_resumes_exactly(train, monkeypatch, tmp_path):
    words = *GAMES, "objective=sft+rl", "method=olora", "steps_per_task=3", "sft.steps=2", "save_freq=1"
    whole = train(*words)
    assert [row["step"] for row in whole.rows() if "sft/loss" in row] == [1, 2, 4, 5]
    assert [row["step"] for row in whole.rows() if "actor/pg_loss" in row] == [3, 6]
    stop_at(monkeypatch, [2, 3, 6])
    with pytest.raises(KeyboardInterrupt):
        train(*words, out=tmp_path)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            clagent.resume(tmp_path, progress=False)
    assert_same(whole, clagent.resume(tmp_path, progress=False))


def test_a_later_stage_with_no_solver_is_refused_before_the_run(train, tmp_path):
    with pytest.raises(clagent.InputError, match="Colours has no solver"):
        train("tasks=[MiniBandit,Colours]", "objective=sft", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_full_games_preset_runs_on_the_games_as_they_are(small, train, tmp_path):
    words = [word for word in small if not word.startswith(("algorithm", "es_manager", "actor_rollout_ref.actor"))]
    words += [
        "steps_per_task=1",
        "sft.env_groups=1",
        "agent_proxy={thought_tokens:300,max_turn:1}",
        "trainer.logger=[]",
    ]
    with pytest.warns(clagent.ClagentWarning, match="actions to win"):
        run = clagent.train("full_games", [*words, "es_manager={val:{env_groups:1},test:{env_groups:1}}"], tmp_path)
    assert run.results["tasks"] == ["Bandit", "CoordSokoban", "CoordFrozenLake"] and not run.config.custom_envs
    assert all(row["sft/turns"] == 1 for row in run.rows()[1:])
