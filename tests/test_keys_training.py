"""The keys of a local training run: each changes what it is meant to change, against the same run without it."""

import json
from collections import Counter
from contextlib import chdir, closing
from functools import cache, cached_property
from operator import gt, lt, ne
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import clagent
from clagent.config.load import load_config
from clagent.policy.testing import save_tiny_model
from clagent.stream import agent
from clagent.stream.plan import make_plan

BASE = "tasks=[Colours]", "trainer={general_tokens:0,test_freq:0,val_before_train:false}"
ACTOR, ROLLOUT, METHOD = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "continual_learning.method"

# What a key needs around it in order to be read.
TWO = ("tasks=[Colours,Animals]",)
TURNS = ("tasks=[Tagged]",)
FREE = "agent_proxy.reply_mode=free", f"{ROLLOUT}.response_length=6"
EPOCHS = (f"{ACTOR}.ppo_epochs=4",)
KL = *TWO, f"{ACTOR}.use_ref=true"
CRITIC = "tasks=[Tagged,Colours]", "algorithm.adv_estimator=bi_level_gae"
CENTRED = *CRITIC, "agent_proxy.reward_normalization.method=mean"
GENERAL = ("trainer.general_tokens=32",)
WARM = "tasks=[MiniBandit,ConflictB]", "steps_per_task=1", "warm_start={steps:2,env_groups:4}"
SFT = "tasks=[MiniBandit]", "objective=sft", "sft.env_groups=4"
STREAM = "tasks=null", "generated_stream.length=4"
REPLAY, GRAPH, MEM1 = ("memory=replay",), ("memory=graph",), (*TURNS, "memory=mem1", "mem1.state_tokens=8")
OLORA, EWC, INFLORA, REHEARSAL = ((*TWO, f"method={name}") for name in ("olora", "ewc", "inflora", "rehearsal"))
ELLA, PROJECTION, ROUTED = ((*TWO, f"method={name}") for name in ("ella", "projection", "routed"))


class Trial:
    """Some overrides, and what comes of them. It trains only when something of the run is asked for."""

    def __init__(self, config, train):
        self.config, self._train = config, train

    @cached_property
    def plan(self):
        return make_plan(self.config)

    @cached_property
    def run(self):
        """All that the run leaves, but for timings and its host."""
        with mock.patch.object(agent, "save_checkpoint", wraps=agent.save_checkpoint) as save:
            run = self._train()
        saved, timed = [call.args[0] for call in save.call_args_list], ("timing_s/", "_per_second")
        return {
            "saved": [int(folder.name.removeprefix("global_step_")) for folder in saved],
            "results": run.results | {"host": None},
            "rows": [{k: v for k, v in row.items() if not any(word in k for word in timed)} for row in run.rows()],
            "episodes": {
                path.stem: [json.loads(line) for line in path.read_text().splitlines()]
                for path in (run.folder / "episodes").iterdir()
            },
            "tensors": {
                f"{path.parent.name}/{path.stem}": {key: value.tolist() for key, value in load_file(path).items()}
                for path in saved[-1].rglob("*.safetensors")
            },
        }

    def episodes(self, split="train"):
        """The last that were saved."""
        return self.run["episodes"][f"{split}_{self.run['saved'][-1]}"]

    def turns(self):
        return [turn for episode in self.episodes() for turn in episode["turns"]]

    def validation(self):
        with closing(agent.Agent(self.plan)) as built:
            return built.score("Colours", "val").episodes


def metric(name, step=1):
    return lambda trial: trial.run["rows"][step][name]


def logged(name):
    return lambda trial: [row["step"] for row in trial.run["rows"] if name in row]


def result(name):
    return lambda trial: trial.run["results"][name]


def tensors(part):
    return lambda trial: trial.run["tensors"][part]


def shown(text):
    """How often the first prompt of the last test has `text`."""
    return lambda trial: trial.episodes("test")[0]["turns"][0]["prompt"].count(text)


def groups(split):
    return lambda trial: list(Counter(episode["group"] for episode in trial.episodes(split)).values())


def adam_steps(role):
    return lambda trial: {n for key, n in tensors(f"{role}/optimizer")(trial).items() if key.endswith("/step")}


def norm(side):
    return lambda trial: sum(
        float(torch.tensor(weight).norm()) for key, weight in weights(trial).items() if side in key
    )


def basis_size(trial):
    return sum(map(len, tensors("actor/method")(trial).values()))


def ranks(trial):
    return sorted({(key.split(".")[-1], len(weight)) for key, weight in weights(trial).items() if "lora_A" in key})


def adapted(place):
    return lambda trial: len({key.split(".")[place] for key in weights(trial)})


def validation_groups(trial):
    return list(Counter(episode.group for episode in trial.validation()).values())


def validation_varies(trial):
    return len({(episode.group, episode.turns[0].reply) for episode in trial.validation()}) > 2


def rates(trial):
    return [row["actor/lr"] for row in trial.run["rows"][1:]]


def cache_tokens(trial):
    with closing(agent.Agent(trial.plan)) as built:
        return built._sampler.cache.capacity


def examples(trial):
    return [episode["turns"][0]["prompt"] for episode in trial.episodes("test")]


def actions(trial):
    return {action for turn in trial.turns() for action in turn["actions"]}


def most_actions(trial):
    return max(len(turn["actions"]) for turn in trial.turns())


def stream(trial):
    return [stage.task for stage in trial.plan.stages]


def houses_agree(trial):
    def answer(tag, seed):
        env = trial.plan.tasks[tag].make()
        env.reset(seed)
        return env.solve()

    return {answer("RedHouse", seed) == answer("BlueHouse", seed) for seed in range(20)}


weights, value_head = tensors("actor/stack"), tensors("critic/value_head")
peak, validated = metric("train/peak_tokens"), logged("val-env/Colours/success")
ONE, BOTH = [("adapter_0", 4)], [("adapter_0", 4), ("adapter_1", 4)]

# key: its new value, what to observe, how that stands without and with it (a pair or a relation), other overrides
EFFECTS = {
    "model_path": ("other", metric("general/base_perplexity", 0), ne, GENERAL),
    "tokenizer_path": ("other", peak, lt, ("tasks=[MiniBandit]",)),
    "chat_template": ("template.jinja", shown("Hark"), (0, 1), ()),
    "seed": (1, lambda trial: [episode["problem"] for episode in trial.episodes()], ne, ()),
    "tasks": ("[Animals]", actions, ({"Up", "Down"}, {"Left", "Right"}), ()),
    "eval_tasks": (
        "[Animals]",
        lambda t: {e["task"] for e in t.episodes("test")} - {"Colours"},
        (set(), {"Animals"}),
        (),
    ),
    "objective": ("sft", logged("sft/loss"), ([], [1, 2]), ("tasks=[MiniBandit]",)),
    "memory": ("current", peak, gt, TURNS),
    "ppo_mini_batch_size": (8, metric("actor/updates"), (1, 2), ()),
    "micro_batch_tokens": (1, metric("perf/update_tokens"), lt, ()),
    "lora.rank": (2, ranks, (ONE, [("adapter_0", 2)]), ()),
    "lora.alpha": (16, metric("actor/grad_norm"), lambda old, new: new == pytest.approx(2 * old) and old > 0, ()),
    "lora.target_modules": ("[q_proj,v_proj]", adapted(-3), (7, 2), ()),
    "lora.top_layers": (1, adapted(-5), (2, 1), ()),
    "agent_proxy.reply_mode": ("choice", metric("train/action_is_valid"), (0, 1), FREE),
    "agent_proxy.enable_think": ("false", shown("<think>"), (2, 0), FREE),
    "agent_proxy.thought_tokens": (4, lambda trial: "</think>" in trial.turns()[0]["reply"], (False, True), ()),
    "agent_proxy.max_turn": (2, metric("train/turns"), (3, 2), TURNS),
    "agent_proxy.max_actions_per_turn": (2, most_actions, (1, 2), TURNS),
    "agent_proxy.action_sep": (
        "';'",
        lambda trial: any(" ; " in turn["reply"] for turn in trial.turns()),
        (False, True),
        (*TURNS, "agent_proxy.max_actions_per_turn=2"),
    ),
    "agent_proxy.max_context_window": (2, peak, gt, (*TURNS, "memory=window")),
    "agent_proxy.turn_notes": ("true", shown("Actions left: 1"), (0, 1), ()),
    "agent_proxy.reward_normalization.method": ("mean", metric("critic/loss"), gt, CRITIC),
    "agent_proxy.reward_normalization.grouping": ("batch", metric("critic/loss"), ne, CENTRED),
    "custom_envs.<tag>.env_type": ("Animals", actions, ({"Up", "Down"}, {"Left", "Right"}), TURNS),
    "custom_envs.<tag>.env_config": (
        "{safe_reward:0.3}",
        lambda trial: {turn["reward"] for turn in trial.turns()} - {0, 1},
        ({0.1}, {0.3}),
        (*TURNS, "custom_envs.Tagged.env_type=MiniBandit"),
    ),
    "custom_envs.<tag>.env_instruction": ("Hark", shown("Hark"), (0, 1), TURNS),
    "custom_envs.<tag>.max_actions_per_traj": (4, metric("train/turns"), (3, 4), TURNS),
    "custom_envs.<tag>.max_turn": (2, metric("train/turns"), (3, 2), TURNS),
    "custom_envs.<tag>.max_actions_per_turn": (2, most_actions, (1, 2), TURNS),
    "es_manager.format_penalty": (-0.5, metric("train/reward"), pytest.approx((-0.1, -0.5)), FREE),
    "es_manager.train.env_groups": (2, groups("train"), ([4] * 4, [4] * 2), ()),
    "es_manager.train.group_size": (2, groups("train"), ([4] * 4, [2] * 4), ()),
    "es_manager.val.env_groups": (3, validation_groups, ([1] * 2, [1] * 3), ()),
    "es_manager.val.group_size": (3, validation_groups, ([1] * 2, [3] * 2), ()),
    "es_manager.test.env_groups": (2, groups("test"), ([1] * 4, [1] * 2), ()),
    "es_manager.test.group_size": (2, groups("test"), ([1] * 4, [2] * 4), ()),
    f"{ROLLOUT}.temperature": (0.1, metric("actor/entropy"), gt, ()),
    f"{ROLLOUT}.val_kwargs.temperature": (5, validation_varies, (False, True), ("es_manager.val.group_size=16",)),
    f"{ROLLOUT}.top_p": (0.01, metric("train/varied_groups"), lambda old, new: old > new == 0, ()),
    f"{ROLLOUT}.val_kwargs.top_p": (
        0.01,
        validation_varies,
        (True, False),
        ("es_manager.val.group_size=16", f"{ROLLOUT}.val_kwargs.temperature=5"),
    ),
    f"{ROLLOUT}.max_model_len": (100, metric("train/trimmed"), (0, 1), TURNS),
    f"{ROLLOUT}.response_length": (3, metric("train/response_length"), (6, 3), FREE),
    f"{ROLLOUT}.rollout_filter_ratio": (0.5, metric("train/batch_size"), (16, 8), ()),
    f"{ROLLOUT}.state_filter_share": (0.1, metric("perf/update_tokens"), gt, ()),
    f"{ROLLOUT}.kv_cache_mb": (1, cache_tokens, lambda old, new: old == 16 * new > 0, ()),
    f"{ACTOR}.optim.name": ("sgd", adam_steps("actor"), ({2}, set()), ()),
    f"{ACTOR}.optim.lr": (0.001, norm("lora_B"), gt, ()),
    f"{ACTOR}.optim.lr_warmup_steps": (1, rates, ([0.01, 0.01], [0.005, 0.01]), ()),
    f"{ACTOR}.optim.lr_scheduler_type": ("linear", rates, ([0.01, 0.01], [0.01, 0.005]), ()),
    f"{ACTOR}.optim.betas": ("[0.5,0.9]", weights, ne, ()),
    f"{ACTOR}.optim.weight_decay": (10, norm("lora_A"), gt, ()),
    f"{ACTOR}.optim.grad_clip": (1e-9, norm("lora_B"), gt, ()),
    f"{ACTOR}.optim.penalty_step": ("joint", weights, ne, OLORA),
    f"{ACTOR}.clip_ratio_low": (0.001, metric("actor/pg_clipfrac"), lt, EPOCHS),
    f"{ACTOR}.clip_ratio_high": (0.001, metric("actor/pg_clipfrac"), lt, EPOCHS),
    f"{ACTOR}.clip_ratio_c": (1.001, metric("actor/pg_loss"), ne, EPOCHS),
    f"{ACTOR}.entropy_coeff": (0.5, metric("actor/loss"), gt, ()),
    f"{ACTOR}.kl_loss_coef": (5, metric("actor/loss", 2), lt, KL),
    f"{ACTOR}.kl_reference": ("task_start", metric("kl_divergence", 3), lambda old, new: old > 1e-6 > new, KL),
    f"{ACTOR}.use_ref": ("true", logged("kl_divergence"), ([], [1, 2]), ()),
    f"{ACTOR}.ppo_epochs": (4, metric("actor/updates"), (1, 4), ()),
    "critic.optim.lr": (0.01, value_head, ne, CRITIC),
    "critic.cliprange_value": (1e-6, value_head, ne, CRITIC),
    "critic.ppo_epochs": (1, adam_steps("critic"), ({16}, {4}), CRITIC),
    "algorithm.adv_estimator": ("gae", logged("critic/loss"), ([], [1, 2]), ()),
    "algorithm.gamma": (0.5, metric("critic/loss"), gt, (*TURNS, "algorithm.adv_estimator=gae")),
    "algorithm.lam": (0.5, metric("critic/loss"), gt, CRITIC),
    "algorithm.high_level_gamma": (0.5, metric("critic/loss"), gt, CRITIC),
    "algorithm.norm_adv_by_std_in_grpo": ("false", metric("actor/grad_norm"), gt, ()),
    "algorithm.whiten": ("false", metric("actor/pg_loss"), lambda old, new: abs(old) < 1e-4 < -new, CRITIC),
    f"{METHOD}.name": ("olora", ranks, (ONE, BOTH), TWO),
    "continual_learning.steps_per_task": ("{Colours:1,default:2}", result("steps"), ([0, 2, 4], [0, 1, 3]), TWO),
    "continual_learning.task_order": ("10", metric("task"), ("Colours", "Animals"), TWO),
    "continual_learning.reset_optimizer": ("true", adam_steps("actor"), ({4}, {2}), TWO),
    "continual_learning.reset_critic": ("true", metric("critic/loss", 3), ne, CRITIC),
    "experience_replay.buffer_size": (1, metric("train/buffer_size", 2), lambda old, new: old > new == 1, REPLAY),
    "experience_replay.val_frequency": (1, metric("train/buffer_size"), lambda old, new: old > new == 1, REPLAY),
    "experience_replay.max_examples_in_prompt": (1, shown("From a won episode"), (3, 1), REPLAY),
    "experience_replay.example_selection": ("recent", examples, ne, REPLAY),
    "experience_replay.context": ("current", peak, gt, (*TURNS, *REPLAY)),
    "episodic.capacity": (2, metric("train/situations", 2), lambda old, new: old > new == 2, ("memory=episodic",)),
    "episodic.context": ("current", peak, gt, (*TURNS, "memory=episodic")),
    "mem1.state_tokens": (4, metric("train/response_length"), gt, MEM1),
    "mem1.blank": ("true", peak, gt, MEM1),
    "graph.capacity": (2, metric("train/facts", 2), lambda old, new: old > new == 2, GRAPH),
    "graph.top_k": (1, shown("From a won episode"), (3, 1), GRAPH),
    "graph.context": ("current", peak, gt, (*TURNS, *GRAPH)),
    "sft.source": ("won.jsonl", lambda trial: len({e["problem"] for e in trial.episodes()}), (4, 1), SFT),
    "sft.steps": (3, logged("sft/loss"), ([1, 2], [1, 2, 3]), (*SFT, "objective=sft+rl", "steps_per_task=4")),
    "sft.env_groups": (2, metric("train/episodes"), (4, 2), SFT),
    "sft.mini_batch_size": (2, metric("actor/updates"), (1, 2), SFT),
    "sft.lr": (0.01, norm("lora_B"), lt, SFT),
    "sft.hint": ("Again", metric("distill/loss"), ne, (*SFT, "objective=distill")),
    "sft.model_share": (0.5, logged("train/success"), ([], [1, 2]), SFT),
    "warm_start.steps": (3, metric("warm_start/episodes", 0), (8, 12), WARM),
    "warm_start.source": ("won.jsonl", metric("warm_start/first_loss", 0), ne, WARM),
    "warm_start.tasks": ("[ConflictB]", metric("warm_start/first_loss", 0), ne, WARM),
    "warm_start.env_groups": (2, metric("warm_start/episodes", 0), (8, 4), WARM),
    "warm_start.lr": (0.01, metric("warm_start/last_loss", 0), ne, WARM),
    "generated_stream.length": (2, lambda trial: len(stream(trial)), (4, 2), STREAM),
    "generated_stream.conflict": (0, houses_agree, ({False}, {True}), STREAM),
    "generated_stream.recurrence": (1, lambda trial: len(set(stream(trial))), (4, 2), STREAM),
    "generated_stream.seed": (1, stream, ne, (*STREAM, "generated_stream={length:8,recurrence:0.5}")),
    "trainer.total_training_steps": (
        3,
        result("steps"),
        ([0, 1], [0, 3]),
        ("steps_per_task=null", "total_training_steps=1"),
    ),
    "trainer.test_freq": (1, validated, ([], [1, 2]), ()),
    "trainer.val_before_train": ("true", validated, ([], [0]), ()),
    "trainer.val_tasks": ("current", validated, ([2, 4], [2]), (*TWO, "test_freq=2")),
    "trainer.save_freq": (1, lambda trial: trial.run["saved"], ([2], [1, 2]), ()),
    "trainer.save_seconds": (1e-9, lambda trial: trial.run["saved"], ([2], [1, 2]), ()),
    "trainer.general_text": ("text.txt", metric("general/base_perplexity", 0), ne, GENERAL),
    "trainer.general_tokens": (8, metric("general/base_perplexity", 0), ne, GENERAL),
    # A method's own keys stand under `continual_learning.method`.
    "olora:lambda_ortho": (
        1,
        metric("cl/ortho_loss", 3),
        lambda old, new: new == pytest.approx(2 * old) and old > 0,
        OLORA,
    ),
    "olora:lambda_l2": (0.1, logged("cl/l2_loss"), ([], [1, 2, 3, 4]), OLORA),
    "olora:lora_rank": (2, ranks, (BOTH, [("adapter_0", 2), ("adapter_1", 2)]), OLORA),
    "olora:ortho_side": ("B", metric("cl/ortho_loss", 3), lambda old, new: old > new == 0, OLORA),
    "olora:ortho_norm": ("l2", metric("cl/ortho_loss", 3), gt, OLORA),
    "ewc:lambda_ewc": (2, metric("cl/ewc_loss", 4), lambda old, new: new == pytest.approx(2 * old) and old > 0, EWC),
    "ewc:stored_states": (1, tensors("actor/method"), ne, EWC),
    "inflora:stored_states": (1, basis_size, gt, INFLORA),
    "inflora:protected_energy": (0.5, basis_size, gt, INFLORA),
    "inflora:basis_tokens": (1, basis_size, gt, INFLORA),
    "projection:stored_states": (1, basis_size, gt, PROJECTION),
    "projection:protected_energy": (0.5, basis_size, gt, PROJECTION),
    "projection:basis_tokens": (1, basis_size, gt, PROJECTION),
    "ella:lambda_ella": (0, metric("cl/ella_loss", 4), lambda old, new: old > new == 0, ELLA),
    "routed:router_blocks": (1, tensors("actor/method"), ne, ROUTED),
    "rehearsal:lambda_rehearsal": (0, metric("cl/rehearsal_loss", 4), lambda old, new: old > new == 0, REHEARSAL),
    "rehearsal:stored_states": (1, metric("cl/rehearsal_loss", 4), ne, REHEARSAL),
    "rehearsal:rehearsed_states": (1, metric("cl/rehearsal_loss", 4), ne, REHEARSAL),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The current folder has the files that the table names."""
    with chdir(tmp_path_factory.mktemp("keys")):
        save_tiny_model("other")
        Path("template.jinja").write_text("Hark{% for m in messages %} {{ m.content }}<|end|>{% endfor %}")
        Path("text.txt").write_text("The kettle is on, and the cups are in the sink.")
        env = clagent.make_env("MiniBandit")
        env.reset(problem := next(seed for seed in range(100) if env.split(seed) == "train"))
        won = {"task": "MiniBandit", "problem": problem, "success": True, "turns": [{"actions": env.solve()}]}
        Path("won.jsonl").write_text(json.dumps(won) + "\n")
        yield


@pytest.fixture(scope="module")
def trial(train, blank, small, files):
    """The trial of some overrides, which is made once. `trial.__wrapped__` makes it again."""
    return cache(lambda *words: Trial(load_config(blank, [*small, *BASE, *words]), lambda: train(*BASE, *words)))


@pytest.mark.parametrize(
    "context", sorted({context for _, _, expected, context in EFFECTS.values() if expected is ne}), ids=" ".join
)
def test_a_run_repeats_exactly_so_a_difference_is_the_keys(trial, context):
    first, second = trial(*context), trial.__wrapped__(*context)
    assert stream(first) == stream(second) if "tasks=null" in context else first.run == second.run


@pytest.mark.filterwarnings("ignore::clagent.ClagentWarning")
@pytest.mark.parametrize("key", EFFECTS)
def test_the_key_has_its_effect(trial, key):
    value, observe, expected, context = EFFECTS[key]
    name = f"{METHOD}.{key.partition(':')[2]}" if ":" in key else key.replace("<tag>", "Tagged")
    found = observe(trial(*context)), observe(trial(*context, f"{name}={value}"))
    assert expected(*found) if callable(expected) else found == expected, found
