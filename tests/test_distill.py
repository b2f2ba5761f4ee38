"""Self-distillation: its loss against plain Hugging Face passes, and its stages through the whole loop."""

import json
from contextlib import closing

import pytest
import torch
from test_demonstrations import episodes, stack
from test_resume import SCHEDULE, assert_same, whole_and_broken
from transformers import AutoModelForCausalLM

import clagent
from clagent.config.load import load_config
from clagent.envs.task import Task
from clagent.policy.model import load_policy
from clagent.policy.sampler import LocalSampler
from clagent.rl import logprobs
from clagent.rl.demonstrations import Solver
from clagent.rl.distill import practise
from clagent.rl.learner import LocalLearner
from clagent.rl.player import ModelPlayer

pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect")

DISTILL = "objective=distill", "sft={env_groups:4,lr:0.01,hint:Once more please}", "test_freq=0"
GAMES = "tasks=[MiniBandit,MiniSokoban]", *DISTILL
TEACHER = "actor_rollout_ref.actor.kl_reference"
FREE = "agent_proxy.reply_mode=free", "actor_rollout_ref.rollout.response_length=6"
HINT, RECALLED = "Once more please", "From a won episode"


@pytest.fixture
def taught(monkeypatch):
    """The student's and the teacher's prompt of every turn that is learned from."""
    prompts, optimise = [], LocalLearner.optimise

    def watched(self, batches, lr):
        decode = self.policy.chat.decode
        prompts.extend((decode(one.sample.prompt), decode(one.teacher_prompt)) for batch in batches for one in batch)
        return optimise(self, batches, lr)

    monkeypatch.setattr(LocalLearner, "optimise", watched)
    return prompts


def dense(model, weights, prompt, sample):
    """Each decision's distribution from one plain pass, with the adapter `weights` added to the model's own."""
    merged = {}
    for name, a in weights.items():
        if "lora_A" in name:
            key = name.partition(".lora_A")[0] + ".weight"
            merged[key] = model.get_parameter(key) + 8 / 4 * weights[name.replace("lora_A", "lora_B")] @ a
    logits = torch.func.functional_call(model, merged, torch.tensor([prompt + sample.tokens])).logits[0].double()
    for place in sample.decisions:
        row = logits[len(prompt) + place - 1] / sample.temperature
        yield (row[list(sample.allowed[place])] if sample.allowed[place] else row).softmax(0)


@pytest.mark.parametrize("reference", ["base", "task_start"])
@pytest.mark.parametrize("words", [(), FREE, ("agent_proxy.thought_tokens=4",)], ids=["choice", "free", "both"])
def test_the_loss_and_its_gradient_are_those_of_dense_passes(blank, small, tiny, monkeypatch, words, reference):
    monkeypatch.setattr(logprobs, "logits_at_once", lambda device: 3000)  # several slices
    sgd = "actor_rollout_ref.actor.optim={name:sgd,grad_clip:1000,weight_decay:0}", "micro_batch_tokens=200"
    recomputed = f"system.gradient_checkpointing={reference == 'base'}"
    config = load_config(blank, [*small, *DISTILL, *sgd, recomputed, f"{TEACHER}={reference}", *words])
    policy, luck = load_policy(config), torch.Generator().manual_seed(0)

    def drawn():
        weights = {key: torch.randn(one.shape, generator=luck) / 8 for key, one in policy.adapters.trainable().items()}
        policy.adapters.assign(weights)
        return weights

    at_start = drawn()
    learner = LocalLearner(policy, config)
    now = {key: weight.requires_grad_() for key, weight in drawn().items()}
    player = ModelPlayer(LocalSampler(policy), policy.chat, config, words == FREE, temperature=0.7)
    lessons = practise(player, Task("MiniSokoban"), Solver(), seed=0)[1][:8]

    model, terms = AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False), []
    for sample, prompt in ((lesson.sample, lesson.teacher_prompt) for lesson in lessons):
        teacher = dense(model, at_start if reference == "task_start" else {}, prompt, sample)
        student = dense(model, now, sample.prompt, sample)
        for place, q, p in zip(sample.decisions, teacher, student, strict=True):
            if sample.allowed[place] is None:
                top = q.topk(20).indices
                q, p = (torch.cat([side[top], 1 - side[top].sum(0, keepdim=True)]) for side in (q, p))
            terms.append((q * (q / p).log()).sum())
    loss = torch.stack(terms).mean()
    expected = torch.cat([one.flatten() for one in torch.autograd.grad(loss, list(now.values()))])

    assert learner.optimise([lessons], lr=1)["distill/loss"] == pytest.approx(loss.item(), rel=1e-3)
    found = torch.cat([(now[key] - weight).flatten() for key, weight in policy.adapters.trainable().items()])
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(("memory", "context"), [("full", HINT), ("mem1", HINT), ("replay", RECALLED)])
def test_only_the_teacher_sees_the_context(train, taught, memory, context):
    run = train(*GAMES, f"memory={memory}", "mem1.state_tokens=4", "save_freq=1", "steps_per_task=3")
    assert taught and all(context in teacher and context not in student for student, teacher in taught)
    for name in "train_3", "train_6", "test_3", "test_6":
        assert not any(context in turn["prompt"] for episode in episodes(run, name) for turn in episode["turns"])


def test_a_loaded_student_goes_without_the_memory_too(train):
    run = train(*GAMES, "memory=replay", "steps_per_task=3")
    alone, helped = (clagent.evaluate(run.folder, words) for words in ([], ["objective=rl"]))
    assert alone["success"] == run.results["success"][-1]
    assert alone["measures"][0]["peak_tokens"] < helped["measures"][0]["peak_tokens"]
    with closing(clagent.strands_model(run.folder)) as model:
        assert not model.memory.recall([], "Pirate or Clerk?")


@pytest.mark.parametrize("words", [("method=olora", f"{TEACHER}=task_start"), ("memory=replay",)], ids=" ".join)
def test_a_resumed_run_is_the_uninterrupted_one(train, tmp_path, words):
    whole, resumed, _ = whole_and_broken(train, (*GAMES, *SCHEDULE, *words), tmp_path)
    assert whole.rows()[-1]["distill/loss"] > 0
    assert_same(whole, resumed)


def test_the_student_approaches_its_teacher(train):
    rows = train("tasks=[MiniBandit]", *DISTILL, "steps_per_task=30", "sft={env_groups:16,lr:0.003}").rows()[1:]
    assert sum(row["distill/loss"] for row in rows[-5:]) < 0.7 * sum(row["distill/loss"] for row in rows[:5])


@pytest.mark.parametrize(("method", "term"), [("olora", "ortho"), ("ewc", "ewc"), ("rehearsal", "rehearsal")])
def test_a_methods_penalty_acts(train, method, term):
    key = f"continual_learning.method.lambda_{term}"
    off, on = (train(*GAMES, f"method={method}", f"{key}={weight}") for weight in (0, 100))
    assert on.rows()[-1][f"cl/{term}_loss"] > 0
    assert any(not torch.equal(weight, stack(off, 4)[name]) for name, weight in stack(on, 4).items())


def test_a_tables_answer_is_shown_for_its_own_question(train, taught, tmp_path):
    rows = "".join(f"{n} {cue},{way}\n" for n in range(20) for cue, way in (("left", "Up"), ("right", "Down")))
    (tmp_path / "ways.csv").write_text("question,answer\n" + rows)
    train(f"tasks=[{tmp_path / 'ways.csv'}]", *DISTILL)
    assert len(taught) == 8
    assert all(teacher.startswith(student + ("Up" if "left" in student else "Down")) for student, teacher in taught)


def test_a_stored_episode_teaches_until_the_student_departs_from_it(train, tmp_path):
    lake = Task("MiniFrozenLake")
    env = lake.make()
    problem = next(seed for seed in lake.problems("train", 50) if env.reset(seed) and len(env.solve()) > 1)
    path = env.solve()
    episode = {"task": lake.tag, "problem": problem, "success": True, "turns": [{"actions": [way]} for way in path]}
    (tmp_path / "won.jsonl").write_text(json.dumps(episode))
    sizes = "es_manager={val:{env_groups:1},test:{env_groups:1}}", "actor_rollout_ref.rollout.temperature=5"
    run = train(f"tasks=[{lake.tag}]", *DISTILL, f"sft={{source:{tmp_path / 'won.jsonl'},env_groups:16}}", *sizes)
    played = [[turn["actions"][0] for turn in one["turns"]] for one in episodes(run, "train_2")]
    on_the_path = sum(moves[:turn] == path[:turn] for moves in played for turn in range(min(len(moves), len(path))))
    assert 16 < run.rows()[2]["distill/turns"] == on_the_path < sum(map(len, played))


@pytest.fixture
def chats(tmp_path):
    said = [("user", "red"), ("assistant", "Left"), ("user", "blue"), ("assistant", "Right")]
    messages = [{"role": role, "content": text} for role, text in said]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    return "tasks=[Colours]", *DISTILL, f"sft.source={tmp_path / 'chats.jsonl'}"


def test_a_transcripts_reply_is_shown_to_the_teacher(train, taught, chats):
    row = train(*chats, *FREE, "steps_per_task=1").rows()[1]
    assert row["distill/loss"] > 0 and "train/success" not in row
    shown = sorted(teacher.removeprefix(student).split()[0] for student, teacher in taught)
    assert shown == ["Left", "Right"] and not any("Right" in student for student, _ in taught)


def test_what_cannot_be_distilled_is_refused_before_the_run(train, chats, tmp_path):
    for words, cause in [
        ((*GAMES, "method=replay"), "method=replay does not"),
        (DISTILL, "Colours has no solver"),
        (chats, "reply_mode=free"),
    ]:
        with pytest.raises(clagent.InputError, match=cause):
            train(*words, out=tmp_path / "run")
        assert not (tmp_path / "run").exists()


def test_a_teachers_prompt_that_does_not_fit_is_reported(train):
    words = "tasks=[MiniBandit]", *DISTILL, f"sft.hint={'Again ' * 200}", "actor_rollout_ref.rollout.max_model_len=100"
    with pytest.warns(clagent.ClagentWarning, match="teacher's prompt does not fit"):
        assert train(*words).rows()[1]["distill/turns"] == 0
