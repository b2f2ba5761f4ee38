"""The keys of the host, mem0, tools, benchmarks and back ends that no other test sees. Ray and vLLM are stand-ins."""

import base64
import json
import os
import shutil
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from servers import chat, serving

import clagent
from clagent.continual.base import make_method
from clagent.core.config import Config
from clagent.core.records import Episode, Request, Turn
from clagent.graph.agent import GraphAgent
from clagent.graph.programs import toolbox
from clagent.memory.context import MEMORIES
from clagent.memory.facts import Facts
from clagent.policy.model import load_policy
from clagent.policy.products import OneDnnLinear, has_onednn
from clagent.policy.sampler import LocalSampler
from clagent.policy.thrift import blocks
from clagent.policy.tiny import tiny_tokenizer
from clagent.policy.tree import PrefixTree
from clagent.rl.advantages import Lesson
from clagent.rl.learner import LocalLearner
from clagent.runs.compose import load_config
from clagent.runs.report import write_report
from clagent.scale import remote, vllm
from clagent.scale.back_ends import start_back_ends
from clagent.scale.cluster import cluster_for
from clagent.scale.crew import Crew
from clagent.tools.registry import make_tools

BRIEF = "tasks=[Colours]", "steps_per_task=1", "trainer.general_tokens=0"


@pytest.fixture(autouse=True)
def own_folder_and_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def config(blank, small):
    return lambda *words: load_config(blank, [*small, *words])


def test_device(config):
    assert load_policy(config("system.device=cpu")).model.device.type == "cpu"
    with pytest.raises(clagent.InputError, match="cuda:99, and PyTorch finds"):
        load_policy(config("system.device=cuda:99"))


def test_dtype(config):
    found = [load_policy(config(f"system.dtype={name}")).model.dtype for name in ("auto", "bfloat16")]
    assert found == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize(("wanted", "passes"), [("false", 1), ("true", 2)])
def test_gradient_checkpointing(config, wanted, passes):
    policy, tree, calls = load_policy(config(f"system.gradient_checkpointing={wanted}")), PrefixTree(), []
    tree.add([11, 12, 13])
    blocks(policy.model)[-1].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    policy.states(tree).sum().backward()
    assert len(calls) == passes


@pytest.mark.skipif(not has_onednn(torch.device("cpu"), torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize("wanted", [False, True])
def test_onednn(config, wanted):
    layers = load_policy(config(f"system.onednn={wanted}")).model.modules()
    assert any(isinstance(layer, OneDnnLinear) for layer in layers) == wanted


def test_threads(config):
    usual = torch.get_num_threads()
    try:
        load_policy(config(f"system.threads={usual + 1}"))
        assert torch.get_num_threads() == usual + 1
    finally:
        torch.set_num_threads(usual)


def test_visible_devices(train):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with mock.patch("torch.cuda.is_initialized", return_value=False):
        train(*BRIEF, "system.CUDA_VISIBLE_DEVICES=98,99")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "98,99"


def test_runs_and_figures_folders(train, blank, small, tmp_path):
    Path("settings.ini").write_text("[clagent]\nfigures_dir = drawn\n")
    run = clagent.train(blank, [*small, *BRIEF, "trainer.logger=[]", "system.runs_dir=kept"])
    with mock.patch("matplotlib.figure.Figure.savefig"):  # which is slow
        write_report([run.folder])
    assert run.folder.parent == tmp_path / "kept" and Path("drawn", run.folder.name, "report.json").exists()


def test_wandb_project(train, tmp_path):
    os.environ.update({f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")})
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    import wandb

    projects, init = [], wandb.init

    def opened(**options):
        projects.append((client := init(**options)).project)
        return client

    try:
        with mock.patch.object(wandb, "init", opened):
            train(*BRIEF, "trainer={logger:[wandb],project_name:mine}")
    finally:
        wandb.teardown()
    assert projects == ["mine"]


@pytest.mark.parametrize(("half_life", "kept"), [(1000, "used"), (1, "recent")])
def test_half_life(config, half_life, kept):
    facts = Facts(config(f"graph={{capacity:2,half_life:{half_life}}}").graph)
    facts.store([("used", "is", "old")], "first")
    facts.use(facts.about("used"))
    facts.step = 10
    facts.store([("recent", "is", "idle")], "second")
    facts.store([("last", "is", "new")], "third")
    assert {subject for subject, _, _ in facts.all} == {kept, "last"}


def won(*observations):
    return [Episode("Doors", 0, 0, [Turn(text, text, "Knock", ("Knock",), 1.0)], True) for text in observations]


@pytest.fixture
def mem0(minilm, tmp_path):
    def opened(folder="memory", **settings):
        memory = MEMORIES["mem0"](Config(mem0=settings))
        memory.folder = tmp_path / folder
        return closing(memory)

    return opened


@pytest.mark.parametrize(("context", "turns"), [("full", 1), ("current", 0)])
def test_mem0_context(mem0, context, turns):
    with mem0(context=context) as memory:
        assert len(memory.recall(won("A red door.")[0].turns, "A hall.")) == turns


@pytest.mark.parametrize("limit", [1, 2])
def test_mem0_max_writes(mem0, limit):
    with mem0(max_writes=limit) as memory:
        memory.update(won("A red door.", "A deep river.", "A high wall."))
        assert memory.metrics() == {"train/memories": limit}


def test_a_vector_store_of_ones_own_is_shared_on_request(mem0, tmp_path):
    store = {"path": str(tmp_path / "shared"), "embedding_model_dims": 384, "on_disk": True}
    Path("own.json").write_text(json.dumps({"vector_store": {"provider": "qdrant", "config": store}}))
    with mem0("first", config="own.json") as memory:
        memory.update(won("A red door."))
    for across_runs, found in (False, 0), (True, 1):
        with mem0("second", config="own.json", across_runs=across_runs) as memory:
            assert len(memory.recall([], "A door.")) == found


def test_embedders(mem0, config):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.models import StaticEmbedding

    SentenceTransformer(modules=[StaticEmbedding(tiny_tokenizer(), embedding_dim=12)], device="cpu").save("narrow")
    with mem0(embedder=os.path.abspath("narrow")) as memory:
        memory.read([["A red door."]])
        assert len(base64.b64decode(memory.state_dict()["mem0"][-1]["vector"])) == 12 * 4
    Path("graph.tsv").write_text("door\tis\tred")
    own = config(f"kg.embedder={os.path.abspath('narrow')}", f"kg.graph={os.path.abspath('graph.tsv')}")
    with closing(GraphAgent(own, [("is",)])) as agent:
        assert agent.world.planner.vectors(["What is X?"]).shape == (1, 12)


def tool(name, **settings):
    return make_tools([name], Config(tools=settings).tools)[name]


def test_search_key_header():
    os.environ["SEARCH_API_KEY"] = "only-a-test"
    with serving(lambda request: (200, {}, [])) as server:
        tool("search", search_url=server.url + "/?q={query}", search_key_header="X-Key")("tea")
    assert (server.seen[0].headers["X-Key"], server.seen[0].headers["Authorization"]) == ("only-a-test", None)


def test_tools_read_the_files_that_are_named():
    Path("notes").mkdir()
    Path("notes/tea.txt").write_text("Tea is at four.")
    Path("graph.tsv").write_text("tea\tserved_at\tfour")
    assert "Tea is at four." in tool("search", documents="notes")("tea")
    assert "served_at" in tool("schema", graph=os.path.abspath("graph.tsv"))()
    assert tool("read_file", files=["notes"])("tea.txt") == "Tea is at four."
    with pytest.raises(clagent.ToolError, match="no file"):
        tool("read_file")("notes/tea.txt")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_page_is_opened_in_the_browser_that_is_named(tmp_path):
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\n: > "$0.ran"\nexec "{shutil.which("chromium")}" "$@"\n')
    launcher.chmod(0o755)
    page = "<p>Sky: <b></b><script>document.querySelector('b').innerText = location.search</script>"
    with serving(lambda request: (200, {"Content-Type": "text/html"}, page)) as server:
        own = Config(kg={"pages": {"sky": server.url + "/?{query}#b"}}, tools={"browser": str(launcher), "timeout": 60})
        assert toolbox(own)["sky"]("grey") == "?grey"
    assert (tmp_path / "launcher.ran").exists()


@pytest.fixture
def answer():
    """Answers a benchmark of four questions with `model`, and gives the results and the requests."""
    for split in "validation", "test":
        rows = ({"task_id": f"{split}{n}", "Question": f"{split} {n}?", "Final answer": "yes"} for n in range(4))
        Path("2023", split).mkdir(parents=True)
        Path("2023", split, "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(*words, model=lambda request: chat("FINAL ANSWER: yes"), preset="gaia"):
        with serving(model) as server, mock.patch.object(clagent.Run, "plot"):
            hosted = "sampler=openai", f"endpoint.url={server.url}/v1", "trainer.logger=[]", "benchmark.path=."
            return clagent.train(preset, [*hosted, *words]).results, [request.body for request in server.seen]

    return run


@pytest.mark.parametrize("split", ["validation", "test"])
def test_benchmark_split_and_limit(answer, split):
    results, asked = answer(f"benchmark={{split:{split},limit:3}}")
    assert results["right"] == len(asked) == 3
    assert all(body["messages"][-1]["content"].startswith(split) for body in asked)


@pytest.mark.parametrize("limit", [2, 3])
def test_benchmark_max_turns(answer, limit):
    endless = chat(clagent.tool_call("calculate", expression="1 + 1"))
    assert len(answer(f"benchmark={{limit:1,max_turns:{limit}}}", model=lambda request: endless)[1]) == limit


def test_benchmark_concurrency(answer):
    pair, flying, counts = threading.Barrier(2, timeout=30), set(), []

    def model(request):
        flying.add(request)
        pair.wait()
        time.sleep(0.2)  # for any third request to arrive
        counts.append(len(flying))
        pair.wait()
        flying.remove(request)
        return chat("FINAL ANSWER: yes")

    assert answer("benchmark.concurrency=2", model=model)[0]["right"] == 4 and max(counts) == 2


def test_the_judge_has_a_server_of_its_own(answer):
    talk = {"session_1": [{"speaker": "Ann", "dia_id": "D1:1", "text": "My dog is Rex."}], "session_1_date_time": "May"}
    qa = [{"question": "What is the dog called?", "answer": "Rex", "evidence": ["D1:1"], "category": 4}]
    Path("talk.json").write_text(json.dumps([{"sample_id": "one", "conversation": talk, "qa": qa}]))
    with serving(lambda request: chat("correct: yes")) as judge:
        words = "benchmark.path=talk.json", "benchmark.judge_model=umpire", f"benchmark.judge_url={judge.url}/v1"
        results, asked = answer(*words, "memory=full", preset="locomo")
    assert (results["right"], len(asked), [request.body["model"] for request in judge.seen]) == (1, 1, ["umpire"])


@pytest.mark.parametrize("cap", [1.5, 2.5])
def test_importance_cap(config, cap):
    policy = load_policy(own := config("sampler=vllm", f"actor_rollout_ref.actor.importance_cap={cap}"))
    (sample,) = LocalSampler(policy, 1).sample([Request((11, 12), max_tokens=2)])
    unlikely = replace(sample, logprobs=tuple(logprob - 3 for logprob in sample.logprobs))
    metrics = LocalLearner(policy, own).update([[Lesson(unlikely, torch.ones(len(sample.decisions)).numpy())]])
    assert (metrics["rollout/importance_weight"], metrics["actor/pg_loss"]) == pytest.approx((cap, -cap))


@pytest.fixture
def engine(config, monkeypatch):
    """Starts `sampler=vllm` on a stand-in that seems to have a GPU, and gives the stand-in."""

    def start(*words):
        policy, library = load_policy(own := config("sampler=vllm", *words)), mock.MagicMock()
        library.LLM.return_value.llm_engine.model_config.max_model_len = 2048
        for name in "vllm", "vllm.lora.request":
            monkeypatch.setitem(sys.modules, name, library)
        with (
            mock.patch.multiple(torch.cuda, is_available=lambda: True, is_bf16_supported=lambda **_: True),
            mock.patch.object(vllm, "_check_probabilities"),
        ):
            back_ends = start_back_ends(policy, own, make_method(own.continual_learning.method), False)[2]
        back_ends.close()
        return library

    return start


@pytest.mark.parametrize(
    ("name", "usual", "value"),
    [("gpu_memory_utilization", 0.3, 0.6), ("enforce_eager", False, True), ("max_lora_rank", 8, 32)],
)
def test_vllm_is_started_with(engine, name, usual, value):
    assert [engine(*words).LLM.call_args.kwargs[name] for words in ([], [f"vllm.{name}={value}"])] == [usual, value]


def test_vllm_adapter_dir(engine, tmp_path):
    Path("shared").mkdir()
    assert Path(engine("vllm.adapter_dir=shared").LoRARequest.call_args.args[2]).is_relative_to(tmp_path / "shared")


@pytest.fixture
def ray(monkeypatch):
    own = mock.MagicMock()
    own.is_initialized.return_value = False
    own.cluster_resources.return_value = own.available_resources.return_value = {"CPU": 2}
    monkeypatch.setitem(sys.modules, "ray", own)
    return own


@pytest.mark.parametrize(("address", "joined"), [("null", "local"), ("auto", "auto")])
def test_ray_address(config, ray, address, joined):
    with cluster_for(config(f"ray.address={address}")):
        assert ray.init.call_args.args == (joined,)


def test_ray_timeout(config, ray, monkeypatch):
    class Silent(Crew):
        def _send(self, order):
            return ["an answer that never comes"]

        def close(self):
            pass

    def wait(waiting, timeout):
        assert ray.wait.call_count < 10
        time.sleep(timeout)
        return [], waiting

    ray.wait.side_effect = wait
    monkeypatch.setattr(remote, "TrainCrew", Silent)
    own = config("learner=fsdp", "ray.timeout=0.3")
    with pytest.raises(clagent.RunError, match=r"did not answer in 0\.3 s"), remote.crew_for(own):
        pass
