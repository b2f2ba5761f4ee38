"""Real vLLM, as a server on loopback and in process, with a small random model."""

import asyncio
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import closing

import psutil
import pytest
import torch

import clagent
from clagent.backends.client import Client
from clagent.backends.gateway import last_sample
from clagent.backends.hosted import HostedCompleter
from clagent.config.host import Endpoint
from clagent.config.load import load_config
from clagent.core.records import Request
from clagent.policy.replies import action_trie
from clagent.policy.testing import save_tiny_model
from clagent.rl.logprobs import forward
from clagent.stream import agent, loop
from clagent.stream.plan import make_plan

pytestmark = pytest.mark.vllm

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.05}
RANK = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    env = clagent.make_env("MiniBandit")
    texts = [text for seed in range(200) for text in (env.reset(seed)[0], env.instruction, *env.actions())]
    return save_tiny_model(tmp_path_factory.mktemp("model"), texts, **SIZES)


def answers(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2).status == 200
    except OSError:
        return False


def kill(process):
    for member in [*process.children(recursive=True), process] if process.poll() is None else []:
        member.kill()
    process.wait()


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"""--model {model} --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 512
        --enable-lora --max-lora-rank {RANK} --logprobs-mode processed_logprobs --no-enable-chunked-prefill
        --kv-cache-memory-bytes {64 << 20} --gpu-memory-utilization 0.1"""
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *options.split()]
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as file:
        process = psutil.Popen(command, env=os.environ | variables, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 600
        while not answers(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        process.words = ["sampler=vllm", f"endpoint.url=http://127.0.0.1:{port}/v1", f"model_path={model}"]
        yield process
    finally:
        kill(process)


def assert_matches(trained):
    """vLLM's log-probabilities are the learner's. Returns those of one fixed choice."""
    policy = trained.learner.policy
    prompt = policy.chat.prompt((("user", "Move."),))
    moves = action_trie(policy.chat, ("Go", "Go left", "Go left twice", "Up"), per_turn=2)
    kinds = [(0.5, moves), (2.5, moves), (0, moves), (0.5, None), (1, None), (0, None)]
    samples = trained._sampler.sample([Request(prompt, n, t, 5, choices=c) for n in range(4) for t, c in kinds])
    assert max(len(sample.decisions) for sample in samples if sample.allowed[0]) > 2
    with torch.no_grad():
        expected = forward(policy, samples).logprobs_and_entropy()[0]
    found = torch.tensor([sample.logprobs[place] for sample in samples for place in sample.decisions])
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    return samples[2].logprobs[samples[2].decisions[0]]


@pytest.mark.parametrize("where", ["server", "in process"])
def test_log_probabilities_match_through_updates_a_task_switch_and_a_resume(
    request, where, model, blank, small, toys, tmp_path
):
    alone = ["sampler=vllm", f"model_path={model}", "vllm.gpu_memory_utilization=0.1"]
    words = request.getfixturevalue("server").words if where == "server" else alone
    config = load_config(blank, [*small, *words, "method=olora", "tasks=[Colours,Animals]"])
    with closing(agent.Agent(make_plan(config))) as trained:
        long = [Request((5 + n,) * 450, n, 1.0, 2) for n in range(16)]  # more than vLLM takes in one pass
        assert all(sample.tokens for sample in trained._sampler.sample(long))
        seen = [assert_matches(trained)]
        for index, tag in enumerate(config.tasks):
            trained.plan.method.on_task_start(index, tag)
            trained.start_task()
            assert assert_matches(trained) == pytest.approx(seen[-1], abs=2e-3)
            metrics = loop.take_step(trained, tag, index + 1)[1]
            assert metrics["rollout/logprob_gap"] < 2e-3
            seen.append(assert_matches(trained))
            assert abs(seen[-1] - seen[-2]) > 0.02  # so a stale adapter or cache would show
        with trained.learner.policy.adapters.only([]):
            assert assert_matches(trained) == pytest.approx(seen[0], abs=2e-3)
        trained.save(tmp_path / "saved", {"step": 2})
    with closing(agent.Agent(make_plan(config))) as resumed:
        resumed.restore(tmp_path / "saved")
        assert assert_matches(resumed) == pytest.approx(seen[-1], abs=2e-3)


def test_a_short_run_learns_minibandit(server, train):
    sizes = "es_manager.train={env_groups:16,group_size:8}", "es_manager.test.env_groups=100", "test_freq=0"
    actor = "actor_rollout_ref.actor={entropy_coeff:0.1,optim:{lr:0.003}}"
    results = train(*server.words, "tasks=[MiniBandit]", "steps_per_task=40", *sizes, actor).results
    assert results["success"][0][0] < 0.65 and results["success"][1][0] > 0.85


def test_several_steps_on_a_rollout_are_those_of_the_local_sampler(server, train):
    words = "actor_rollout_ref.actor={ppo_epochs:2,optim:{name:sgd,lr:0.5}}", "tasks=[Colours]", server.words[-1]
    there, here = train(*words, *server.words).rows()[1], train(*words).rows()[1]
    assert there["actor/ppo_kl"] == pytest.approx(here["actor/ppo_kl"], rel=0.02) and here["actor/ppo_kl"] > 1e-5


def test_demonstrations_and_then_thoughts_before_choices(server, train):
    words = "tasks=[MiniSokoban]", "objective=sft+rl", "agent_proxy.thought_tokens=24", "sft={env_groups:2,lr:0.01}"
    imitated, rewarded = train(
        *server.words, *words, "actor_rollout_ref.rollout.val_kwargs={temperature:1,top_p:0.9}"
    ).rows()[1:]
    assert imitated["sft/turns"] >= 2 and rewarded["train/action_is_valid"] == 1
    assert rewarded["rollout/logprob_gap"] < 2e-3


@pytest.mark.parametrize("method", ["routed", "gated", "projection"])
def test_the_server_has_the_adapters_that_a_method_chooses_or_merges(server, train, method):
    words = f"method={method}", "tasks=[MiniSokoban,MiniFrozenLake]", "actor_rollout_ref.actor.optim.lr=0.02"
    words += "actor_rollout_ref.rollout.val_kwargs.temperature=0", "es_manager.test.env_groups=8", "test_freq=0"
    run = train(*server.words, *words)
    assert all(row["rollout/logprob_gap"] < 2e-3 for row in run.rows()[1:])
    here = clagent.evaluate(run, ["sampler=local"])
    assert (here["success"], here["measures"]) == (run.results["success"][-1], run.results["measures"][-1])


def test_self_distillation_learns_from_the_servers_samples(server, train):
    words = "tasks=[MiniBandit]", "objective=distill", "sft={env_groups:4,lr:0.01}", "agent_proxy.thought_tokens=4"
    for row in train(*server.words, *words).rows()[1:]:
        assert row["distill/turns"] == 4 and row["distill/loss"] > 0 and row["actor/grad_norm"] > 0


@pytest.mark.parametrize("learner", ["fsdp", "verl"])
def test_the_server_follows_the_updates_of_remote_workers(server, train, learner):
    words = *server.words, "method=olora", "actor_rollout_ref.actor.optim={name:sgd,lr:0.5}"
    there, here = train(*words, f"learner={learner}").rows()[1:], train(*words).rows()[1:]
    assert len(there) == 4 and all(row["rollout/logprob_gap"] < 2e-3 for row in there)
    for key in "actor/entropy", "actor/grad_norm":
        assert [row[key] for row in there] == pytest.approx([row[key] for row in here], rel=1e-3)


def test_a_server_that_does_not_fit_is_refused_before_training(server, train, model, tmp_path):
    with pytest.raises(clagent.InputError, match=r"--max-lora-rank 32.*greater than"):
        train(*server.words, "method=olora", f"lora.rank={RANK}", "endpoint.retries=0")
    other = save_tiny_model(tmp_path, **SIZES | {"initializer_range": 0.2})
    with pytest.raises(clagent.InputError, match="another model"):
        train(*server.words, f"model_path={other}")


def test_the_chat_api_of_a_real_server(server, train):
    words = *server.words, "sampler=openai", "method=frozen", "agent_proxy.reply_mode=free", "tasks=[Colours]"
    with pytest.raises(clagent.RunError, match="replies were cut off"):  # a random model hardly ever stops
        train(*words, "actor_rollout_ref.rollout.response_length=4")
    with closing(Client(Endpoint(url=server.words[1].partition("=")[2]), "VLLM_API_KEY")) as client:
        speaker = HostedCompleter(client, server.words[2].partition("=")[2], temperature=1, max_tokens=4)
        said = speaker([("user", "Move.")])
    assert said.prompt_tokens > 0 and 0 < said.reply_tokens <= 4
    with pytest.raises(clagent.InputError, match="do not fit the server's context"):
        train(*words, "actor_rollout_ref.rollout.response_length=500")


def test_in_process_under_papermill(cli, blank, small, model, tmp_path):
    words = "sampler=vllm", f"model_path={model}", "vllm.gpu_memory_utilization=0.1", "tasks=[MiniBandit]"
    done = cli("run", blank, *small, *words, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert clagent.load_run(tmp_path).rows()[-1]["rollout/logprob_gap"] < 2e-3


@pytest.fixture
def gateway(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --store memory --worker {server.words[1].partition('=')[2]}"
    with (tmp_path / "log").open("w") as file:
        process = psutil.Popen([sys.executable, "-m", "rllm_model_gateway", *options.split()], stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while not answers(port):
            assert process.poll() is None and time.monotonic() < deadline, (tmp_path / "log").read_text()[-4000:]
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        kill(process)


def test_a_strands_agent_learns_from_the_gateways_traces(server, gateway, blank, small):
    from strands import Agent
    from strands.models.openai import OpenAIModel

    tasks = [{"question": f"Say something about {n}."} for n in range(30)]
    clagent.register_agent("Talk", tasks, lambda task, answer: len(answer) / 100)(lambda model: Agent(model=model))
    words = [
        "tasks=[Talk]",
        "agent_proxy.reply_mode=free",
        "actor_rollout_ref.rollout={response_length:6,temperature:0.7}",
    ]
    config = load_config(blank, [*small, *server.words, *words, f"endpoint.gateway={gateway}"])
    with (
        closing(agent.Agent(make_plan(config))) as trained,
        closing(Client(Endpoint(url=gateway), "VLLM_API_KEY")) as client,
    ):
        for step in 1, 2:  # the second needs the new adapter behind the gateway
            metrics = loop.take_step(trained, "Talk", step)[1]
            assert metrics["rollout/logprob_gap"] < 2e-3 and metrics["actor/grad_norm"] > 0
        assert len(client.ask("/sessions", None, list)) == 2 * 16

        # Strands' own client leaves a trace that is as good.
        address = {"base_url": f"{gateway}/sessions/own/v1", "api_key": "none"}
        limits = {"max_tokens": 6, "temperature": 1.0, "extra_body": {"tools": None}}  # vLLM refuses an empty list
        model = OpenAIModel(client_args=address, model_id=trained._sampler.current().model, params=limits)

        async def talk():
            return [event async for event in model.stream([{"role": "user", "content": [{"text": "Hello."}]}])]

        asyncio.run(talk())
        sample = last_sample(client, "own", trained.learner.policy.adapters.version)
        with torch.no_grad():
            expected = forward(trained.learner.policy, [sample]).logprobs_and_entropy()[0]
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=2e-3, rtol=0)


def test_the_graph_agent_imports_beside_vllm():
    subprocess.run([sys.executable, "-c", "import clagent.kg.loop, vllm.version"], check=True)


# This one is last, for it ends the server.
def test_a_server_that_goes_away_stops_the_run_and_it_resumes(server, train, monkeypatch, tmp_path):
    usual = loop.train_step

    def step(player, learner, task, config, number, *rest):
        if number == 4:
            kill(server)
        return usual(player, learner, task, config, number, *rest)

    monkeypatch.setattr(loop, "train_step", step)
    with pytest.raises(clagent.RunError, match=r"Stopped at step 4: .* no answer in 2 attempts"):
        train(*server.words, "method=olora", "endpoint.retries=1", out=tmp_path)
    assert [row["step"] for row in clagent.resume(tmp_path, overrides=["sampler=local"]).rows()] == [0, 1, 2, 3, 4]
