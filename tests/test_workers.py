"""Real Ray workers, from Ray Train and from verl, against the local learner."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file

import clagent
from clagent.backends.checks import on_loopback
from clagent.backends.ray import remote
from clagent.backends.ray.cluster import _token
from clagent.config.load import load_config
from clagent.policy.tree import split_among_workers
from clagent.rl.learner import LocalLearner
from clagent.rl.logprobs import input_tokens
from clagent.stream import agent, loop
from clagent.stream.plan import make_plan

pytestmark = pytest.mark.scale

SGD = "actor_rollout_ref.actor.optim={name:sgd,lr:0.1,grad_clip:1000}"
KL = "actor_rollout_ref.actor={kl_loss_coef:0.1,kl_reference:task_start,ppo_epochs:2}"
DISTILL = "sft={env_groups:4,lr:0.1}", "agent_proxy.thought_tokens=3", "actor_rollout_ref.actor.kl_reference=task_start"
FREE = "agent_proxy.reply_mode=free", "actor_rollout_ref.rollout.response_length=6"


def distance(found, expected):
    assert found.keys() == expected.keys()
    first, second = (torch.cat([side[key].flatten() for key in sorted(side)]) for side in (found, expected))
    return float((first - second).norm() / second.norm())


def assert_same_metrics(found, expected):
    keys = [key for key in expected if not key.startswith(("timing", "perf", "task"))]
    assert [found[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-3, abs=1e-5)


def final(run, part="actor/stack"):
    return load_file(run.folder / f"checkpoints/global_step_{run.results['steps'][-1]}/{part}.safetensors")


def products(stack):
    """What each adapter adds to its layer. A and B alone may differ in their signs, which an SVD leaves open."""
    return {key: stack[key.replace("lora_A", "lora_B")] @ a for key, a in stack.items() if "lora_A" in key}


def stop_before(patch, step):
    usual = loop.train_step

    def stopping(player, learner, task, config, number, *rest):
        if number == step:
            raise KeyboardInterrupt
        return usual(player, learner, task, config, number, *rest)

    patch.setattr(loop, "train_step", stopping)


@pytest.fixture(scope="class", params=["fsdp", "verl"])
def learner(request, blank, small):
    """The setting for a back end. Its two workers take long to start, so all runs of a test class share them."""
    word = f"learner={request.param}"
    with (
        remote.start_workers(load_config(blank, [*small, word, "ray.timeout=180"])) as group,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(remote, "start_workers", lambda config: nullcontext(group))
        yield word


def record(train, *words):
    """The settings of an O-LoRA run, and its four batches."""
    batches, update = [], LocalLearner.update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalLearner, "update", lambda self, batch, lr: batches.append(batch) or update(self, batch, lr))
        return train("method=olora", SGD, *words, "lambda_ortho=0.05").config, batches


@pytest.fixture(scope="module")
def recorded(train):
    """Its episodes differ in length."""
    return record(train, "tasks=[MiniSokoban,Colours]", "es_manager.train.env_groups=5", "micro_batch_tokens=150")


def replies(run):
    files = sorted(run.folder.glob("episodes/train_*.jsonl"))
    return [json.loads(line)["turns"][0]["reply"] for file in files for line in file.read_bytes().splitlines()]


def replayed(config, batches, weight=0.05, **settings):
    """For each batch, the change of the weights and the metrics. The second task begins at the third."""
    method = config.continual_learning.method.model_copy(update={"lambda_ortho": weight})
    stream, steps = config.continual_learning.model_copy(update={"method": method}), []
    with closing(
        agent.Agent(make_plan(config.model_copy(update={"continual_learning": stream, **settings})))
    ) as trained:
        for number, batch in enumerate(batches):
            if number % 2 == 0:
                trained.plan.method.on_task_start(number // 2, "")
                trained.start_task()
            weights = trained.learner.policy.adapters.weights()
            before = {key: tensor.detach().clone() for key, tensor in weights.items()}
            metrics = trained.learner.update(batch)
            steps.append(({key: weights[key].detach() - before[key] for key in weights}, metrics))
    return steps


class TestSharedWorkers:
    def test_updates_equal_the_local_ones_across_a_task_boundary(self, learner, recorded):
        config, batches = recorded
        sequences = [input_tokens(lesson.sample) for episode in batches[0] for lesson in episode]
        assert len({sum(len(sequences[index]) for index in part) for part in split_among_workers(sequences, 2)}) == 2
        expected = replayed(config, batches)
        for (change, metrics), (local_change, local) in zip(
            replayed(config, batches, learner=learner.partition("=")[2]), expected, strict=True
        ):
            assert distance(change, local_change) < 1e-4  # with SGD, this is the gradient too
            for key in "actor/grad_norm", "cl/penalty_grad_norm", "actor/entropy":
                assert metrics[key] == pytest.approx(local[key], rel=1e-4)
        for wrong in 0.0, 0.1:  # the penalty dropped, and counted by each of two workers
            assert distance(replayed(config, batches, wrong)[2][0], expected[2][0]) > 1e-2

    def test_updates_on_free_replies_equal_the_local_ones(self, learner, train):
        config, batches = record(train, *FREE)
        batches = [  # the tiny model never writes an answer, so its own advantages are all zero
            [[replace(lesson, advantages=lesson.advantages + n % 3 - 1)] for n, (lesson,) in enumerate(batch)]
            for batch in batches
        ]
        found, expected = replayed(config, batches, learner=learner.partition("=")[2]), replayed(config, batches)
        for (change, metrics), (local_change, local) in zip(found, expected, strict=True):
            assert_same_metrics(metrics, local)
            assert abs(local["actor/pg_loss"]) > 0.01
            assert distance(change, local_change) < 1e-4

    def test_workers_write_the_local_free_replies(self, learner, train):
        """A draw that lies within rounding of the border between two tokens may fall on either side."""
        there, here = replies(train(SGD, *FREE, learner)), replies(train(SGD, *FREE))
        assert len(set(here)) == 32
        assert sum(found != expected for found, expected in zip(there, here, strict=True)) <= 1

    def test_sampling_from_the_sharded_model_gives_the_same_replies(self, learner, train):
        """The second worker has no prompt in the first run, and in the second each takes its own number of passes."""
        for words in ["es_manager.train.env_groups=1"], [*FREE, "method=isolated"]:
            sharded = train(SGD, *words, learner, "ray.shard_sampling=true")
            assert replies(sharded) == replies(train(SGD, *words, learner))

    @pytest.mark.parametrize(
        "words",
        [
            *([f"method={name}"] for name in ("baseline", "inclora", "isolated", "ewc", "inflora", "mix", "replay")),
            *([f"method={name}"] for name in ("ella", "projection", "routed", "gated")),
            ["method=rehearsal", "lora.top_layers=1"],
            ["method=olora", "objective=sft+rl", "tasks=[MiniSokoban,MiniBandit]", "sft={env_groups:4,lr:0.1}"],
            ["method=olora", "objective=distill", "tasks=[MiniSokoban,MiniBandit]", *DISTILL],
            ["method=noisy", "warm_start={steps:1,tasks:[MiniBandit]}", "tasks=[MiniBandit,Colours]"],
            ["method=olora", "algorithm.adv_estimator=gae", "ppo_mini_batch_size=9", KL],
            ["method=olora", "system.gradient_checkpointing=true", "es_manager.train.env_groups=1"],
        ],
        ids=" ".join,
    )
    def test_every_method_gives_the_local_run(self, learner, train, words):
        there, here = train(SGD, *words, learner), train(SGD, *words)
        assert there.results["success"] == here.results["success"]
        for found, expected in zip(there.rows(), here.rows(), strict=True):
            assert_same_metrics(found, expected)
        if "method=replay" not in words:
            assert distance(products(final(there)), products(final(here))) < 1e-3

    def test_a_checkpoint_resumes_on_another_back_end(self, learner, train, tmp_path):
        words = "method=rehearsal", "algorithm.adv_estimator=gae", "save_freq=1", KL
        whole = {name: train(*words, name) for name in (learner, "learner=local")}
        moves = {2: (learner, "learner=local"), 3: ("learner=local", learner), 4: (learner, learner)}
        for step, (first, second) in moves.items():
            with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
                stop_before(patch, step)
                train(*words, first, out=tmp_path / (first + second))
            resumed = clagent.resume(tmp_path / (first + second), overrides=[second])
            for part in "actor/stack", "actor/optimizer", "critic/value_head":
                assert distance(final(resumed, part), final(whole[first], part)) <= (0 if first == second else 2e-3)

    def test_nothing_listens_or_connects_beyond_loopback(self, learner):
        family = psutil.Process().children(recursive=True)
        sockets = [one for member in family if member.status() != "zombie" for one in member.net_connections("inet")]
        assert sum(one.status == "LISTEN" for one in sockets) > 4
        addresses = {end.ip for one in sockets for end in (one.laddr, one.raddr) if end}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        (reporter,) = [member for member in family if "--modules-to-load=UsageStatsHead" in member.cmdline()]
        assert reporter.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        assert Path(reporter.environ()["HOME"], "ray_bootstrap_config.yaml").exists()

    def test_a_workers_error_reads_as_the_local_one(self, learner, train):
        with pytest.raises(clagent.RunError, match=r"Stopped at step 1: The loss is not finite \(cl/stray_loss\)"):
            train("method=stray", learner)


@pytest.mark.parametrize(("first", "second"), [("fsdp", "verl"), ("verl", "local"), ("fsdp", "Ctrl-C")])
def test_a_killed_worker_or_ctrl_c_stops_the_run_and_another_back_end_resumes_it(
    cli, blank, small, toys, train, tmp_path, first, second
):
    words = [*small, "tasks=[Colours,Animals]", "method=troubled", SGD, f"plugins=[{toys}]", "trainer.logger=[]"]
    command = [*cli.command, "run", str(blank), *words, f"learner={first}", "--out", "run"]
    variables = os.environ | {"TROUBLE": "wait at penalty", "TROUBLE_FOLDER": str(tmp_path)}
    with psutil.Popen(command, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (tmp_path / "waiting").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.2)
            family = process.children(recursive=True)
            (worker,) = [member for member in family if member.pid == int((tmp_path / "waiting").read_text())]
            process.send_signal(signal.SIGINT) if second == "Ctrl-C" else worker.send_signal(signal.SIGKILL)
            message = process.communicate(timeout=120)[1]
        finally:
            if process.poll() is None:
                process.kill()
    cause, second = ("Interrupted", "local") if second == "Ctrl-C" else ("A worker failed", second)
    assert process.returncode == 1 and cause in message and "Traceback" not in message, message
    assert all(member.status() == "zombie" for member in psutil.wait_procs(family, timeout=20)[1])

    done = cli("resume", "run", f"plugins=[{toys}]", f"learner={second}", "ray.workers=1", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert distance(final(clagent.load_run(tmp_path / "run")), final(train("method=troubled", SGD))) < 1e-4


def test_sigterm_saves_the_step_although_ray_sets_a_handler_of_its_own(cli, blank, small, toys, tmp_path):
    own = "tasks=[Colours]", "method=signalled", "steps_per_task=4", "learner=fsdp", "ray.workers=1"
    done = cli("run", blank, *small, *own, f"plugins=[{toys}]", "--out", tmp_path / "run", env={"SIGNAL": 15})
    assert done.returncode == 1 and "Interrupted" in done.stderr, done.stderr
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["global_step_2"]


NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=10**8)
print("at", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def two_nodes(home):
    """The address of a cluster that keeps to loopback and reports nothing, as a private Ray does."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", **_token(), **on_loopback()}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        subprocess.Popen([sys.executable, "-c", NODES], env=os.environ | {"HOME": str(home)}, **options) as nodes,
    ):
        yield next(line.split()[1] for line in nodes.stdout if line.startswith("at "))
        nodes.communicate(timeout=60)


def test_workers_on_two_nodes_start_again_with_smaller_passes_when_one_runs_out_of_memory(train, tmp_path, monkeypatch):
    """Each node has one CPU, and so room for one worker."""
    monkeypatch.setenv("TROUBLE_MARK", str(tmp_path / "mark"))
    with two_nodes(tmp_path) as address, pytest.warns(clagent.ClagentWarning, match="micro_batch_tokens is now 512"):
        there = train("method=cramped", SGD, "learner=fsdp", f"ray.address={address}", "ray.timeout=180")
    assert distance(final(there), final(train("method=cramped", SGD))) < 1e-4


def test_too_few_devices_is_one_line(blank, small):
    config = load_config(blank, [*small, "learner=fsdp", "system.device=cuda", "ray.workers=64"])
    with pytest.raises(clagent.InputError, match="needs 64 free GPUs"), remote.start_workers(config):
        pass
