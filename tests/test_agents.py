"""Memories and Strands agents in the training loop, with the real libraries and a tiny model."""

import asyncio
import json
import subprocess
import sys
from contextlib import closing
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from servers import chat, serving
from strands import Agent, tool
from strands.models.openai import OpenAIModel

import clagent
from clagent.cli.main import main
from clagent.config.load import load_config
from clagent.config.training import Config, CustomEnv
from clagent.envs.task import Task
from clagent.policy.chat import Chat
from clagent.policy.testing import tiny_tokenizer
from clagent.rl.demonstrations import Solver
from clagent.rl.episode_metrics import episode_metrics
from clagent.rl.logprobs import forward
from clagent.rl.player import ModelPlayer
from clagent.rl.rollout import rollout
from clagent.rl.sft import Teacher
from clagent.stream import agent as agents
from clagent.stream.loop import take_step
from clagent.stream.plan import make_plan

SEARCH = ["tasks=[SearchQA]", "agent_proxy.reply_mode=free", "actor_rollout_ref.rollout.response_length=6"]


@pytest.mark.parametrize("words", [SEARCH, ["tasks=[MiniFrozenLake]"]], ids=["free", "choice"])
def test_mem1_trains_on_the_very_tokens_that_it_sampled(words, blank, small):
    config = load_config(blank, [*small, *words, "memory=mem1", "mem1.state_tokens=5"])
    with closing(agents.Agent(make_plan(config))) as trained:
        take_step(trained, config.tasks[0], 1)
        episodes = trained.score(config.tasks[0], "val").episodes
        samples = [turn.sample for episode in episodes for turn in episode.turns]
        with torch.no_grad():
            found = forward(trained.learner.policy, samples).logprobs_and_entropy()[0]
    expected = [sample.logprobs[place] for sample in samples for place in sample.decisions]
    torch.testing.assert_close(found, torch.tensor(expected), atol=1e-4, rtol=0)
    assert all(sample.decisions[0] == 0 and len(sample.decisions) < len(sample.tokens) for sample in samples)
    assert max(len(episode.turns) for episode in episodes) > 2


def solver_metrics(memory, tokenizer, **settings):
    limits = {"max_model_len": 10**6, "response_length": 512}
    config = Config(memory=memory, mem1={"state_tokens": 512}, actor_rollout_ref={"rollout": limits})
    task = Task("SearchQA", CustomEnv(env_config={"objectives": 16, **settings}))
    teacher = Teacher(ModelPlayer(None, Chat(tokenizer), config, free=True, temperature=1.0), Solver())
    return episode_metrics(rollout(teacher, task, task.problems("test", 2), 1, 0))


def test_a_solver_answers_sixteen_generated_questions_in_half_the_context():
    full, mem1 = (solver_metrics(memory, tiny_tokenizer()) for memory in ("full", "mem1"))
    assert full["em"] == mem1["em"] == 16
    assert mem1["peak_tokens_without_task"] < full["peak_tokens_without_task"] / 2


def test_a_solver_answers_sixteen_questions_in_a_quarter_of_the_context(data):
    path = data / "hotpotqa" / "hotpotqa_100.json"
    tokenizer = tiny_tokenizer([path.read_text()[:200_000]])
    full, mem1 = (solver_metrics(memory, tokenizer, path=str(path)) for memory in ("full", "mem1"))
    assert full["em"] == mem1["em"] == 16 and full["turns"] == mem1["turns"]
    assert mem1["peak_tokens"] < full["peak_tokens"] / 4 and not (mem1["trimmed"] or full["trimmed"])


@pytest.mark.parametrize("name", ["hotpotqa/hotpotqa_100.json", "musique/answerable_52.jsonl"])
def test_the_solvers_searches_find_most_answers(name, data):
    env, found = clagent.make_env("SearchQA", path=str(data / name), objectives=1), []
    for seed in range(40):
        env.reset(seed)
        *searches, answer = env.solve()
        seen = " ".join(env.step(search)[0] for search in searches)
        found += [answer.lower() in seen.lower()] * (answer not in ("yes", "no"))
        assert env.step(answer)[3]["metrics"] == {"em": 1, "f1": 1}
    assert sum(found) > 0.7 * len(found)


@pytest.mark.parametrize(("retriever", "finds"), [("bm25", False), ("dense", True), ("hybrid", True)])
def test_dense_search_finds_a_document_by_its_meaning(retriever, finds, minilm, tmp_path):
    (tmp_path / "notes").mkdir()
    for name, text in ("1", "My cat sleeps all day."), ("2", "The invoice is overdue."):
        (tmp_path / "notes" / f"{name}.txt").write_text(text)
    (tmp_path / "q.csv").write_text("question,answer\n" + "".join(f"Question {n}?,{n}\n" for n in range(5)))
    settings = {"path": str(tmp_path / "q.csv"), "documents": str(tmp_path / "notes"), "objectives": 1, "top_k": 1}
    env = clagent.make_env("SearchQA", retriever=retriever, **settings)
    env.reset(0)
    assert ("invoice" in env.step("search[unpaid bill]")[0]) == finds


def texts(folder, step):
    state = json.loads((folder / f"checkpoints/global_step_{step}/actor/state.json").read_text())
    return [record["text"] for record in state["memory"]["mem0"] if "text" in record]


def test_mem0_stores_only_training_turns_and_a_resume_undoes_later_writes(train, minilm, tmp_path):
    words = ["memory=mem0", "mem0={top_k:2,max_writes:3}", "test_freq=1"]
    whole = train(*words)
    assert [row["train/memories"] for row in whole.rows()[1:]] == [3, 6, 9, 12]
    task = Task("Colours")
    held_out = {task.make().reset(seed)[0] for split in ("val", "test") for seed in task.problems(split, 99)}
    assert not held_out & {text.partition(" ->")[0] for text in texts(whole.folder, 4)}
    assert "Remembered: " in (whole.folder / "episodes/test_4.jsonl").read_text()

    save = agents.BaseAgent.save

    def failing(self, folder, notes):
        if notes["step"] == 4:
            raise KeyboardInterrupt
        save(self, folder, notes)

    with mock.patch.object(agents.BaseAgent, "save", failing), pytest.raises(KeyboardInterrupt):
        train(*words, out=tmp_path / "run")
    resumed = clagent.resume(tmp_path / "run")
    assert texts(resumed.folder, 4) == texts(whole.folder, 4)
    first, second = (
        load_file(run.folder / "checkpoints/global_step_4/actor/stack.safetensors") for run in (whole, resumed)
    )
    assert all(torch.equal(first[key], second[key]) for key in first)

    journal = next(whole.folder.glob("memory/mem0/*/memories.jsonl"))
    before = journal.read_bytes()
    assert clagent.evaluate(whole.folder / "checkpoints/global_step_2")["success"] == whole.results["success"][1]
    assert journal.read_bytes() == before


def test_runs_stay_apart_in_a_vector_store_of_the_users_own(minilm, tmp_path):
    store = {
        "provider": "qdrant",
        "config": {"path": str(tmp_path / "q"), "embedding_model_dims": 384, "on_disk": True},
    }
    (tmp_path / "own.json").write_text(json.dumps({"vector_store": store}))

    def opened(run, **settings):
        return closing(clagent.make_memory("mem0", tmp_path / run, config=str(tmp_path / "own.json"), **settings))

    with opened("first") as memory:
        memory.read([["Tea is at four."]])
        state = memory.state_dict()
        memory.read([["Tea is green."]])
        memory.load_state_dict(state)
        assert [turn.message for turn in memory.recall([], "Tea?")] == ["Remembered: Tea is at four."]
    with opened("second") as memory:
        assert not memory.recall([], "Tea?")
    with opened("second", across_runs=True) as memory:
        assert len(memory.recall([], "Tea?")) == 1
    with opened("second", across_runs=True, user_id="other") as memory:
        assert not memory.recall([], "Tea?")


def test_extraction_by_a_model_that_is_too_small_says_so(train, minilm):
    with pytest.raises(clagent.InputError, match=r"mem0\.infer needs a context"):
        train("memory=mem0", "mem0.infer=true")


def test_mem0_connects_nowhere_and_leaves_nothing_at_home(minilm, tmp_path):
    code = f"""
import os, sys
os.environ.pop("HF_HUB_OFFLINE"), os.environ.pop("MEM0_TELEMETRY", None)
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(3)
sys.addaudithook(refuse)
import clagent
from clagent.cli.main import main
memory = clagent.make_memory("mem0", embedder={str(minilm)!r})
memory.read([["Tea is at four."]])
assert memory.recall([], "Tea?")
memory.close()"""
    with mock.patch.dict("os.environ", HOME=str(tmp_path)):
        subprocess.run([sys.executable, "-c", code], check=True)
    assert not list(tmp_path.glob(".mem0*"))


@tool
def peek(door: int) -> str:
    """Look behind a door."""
    return "red" if door % 2 else "blue"


def register_doors(tag, reward=lambda task, answer: float(answer == task["answer"]), **options):
    tasks = [{"question": f"Door {n}?", "door": n, "answer": "Up" if n % 2 else "Down"} for n in range(60)]

    def choices(task, turn):
        return [clagent.tool_call("peek", door=task["door"])] if turn == 0 else ["Up", "Down"]

    factory = options.pop("factory", lambda model: Agent(model=model, tools=[peek]))
    clagent.register_agent(tag, tasks, reward, max_turns=2, choices=choices, **options)(factory)


@pytest.mark.parametrize("words", [["method=olora"], ["method=rehearsal", "memory=mem1", "mem1.state_tokens=4"]])
def test_a_strands_agent_is_a_task_in_a_stream(words, train, capsys):
    register_doors("Doors")
    run = train("tasks=[Doors,Colours]", *words)
    assert run.rows()[1]["train/turns"] == 2 and run.rows()[1]["actor/grad_norm"] > 0
    assert 0.3 < run.results["random"][0] < 0.7
    turns = json.loads((run.folder / "episodes/test_2.jsonl").read_text().splitlines()[0])["turns"]
    assert turns[1]["observation"] in ("<tool_response>red</tool_response>", "<tool_response>blue</tool_response>")
    assert "Tool #" not in capsys.readouterr().out


def test_an_async_judge_sees_the_tool_calls_and_names_its_parts(train, tmp_path, capsys):
    async def judge(task, answer, episode):
        calls = [block for message in episode for block in message["content"] if "toolUse" in block]
        return {"looked": 0.6 * len(calls), "right": 0.3 * (answer == task["answer"])}

    register_doors("Doors", judge, success_threshold=0.8)
    run = train("tasks=[Doors]", "method=frozen", "memory=replay")
    row, success = run.rows()[-1], run.results["success"][-1][0]
    assert 0 < row["train/success"] < 1 and row["train/buffer_size"] > 0
    assert row["train/reward"] == pytest.approx(0.6 + 0.3 * row["train/success"])
    measures = run.results["measures"][-1][0]
    assert (measures["reward/looked"], measures["reward"]) == pytest.approx((0.6, 0.6 + 0.3 * success))
    assert main(["report", str(run.folder), "--out", str(tmp_path / "report"), "--json"]) == 0
    assert "mean_reward" in capsys.readouterr().out


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "gae"])
def test_episodes_whose_judge_times_out_are_left_out_and_counted(train, estimator):
    def judge(task, answer):
        if env.split(task["door"]) == "train" and answer == "Up":
            raise TimeoutError
        return 0.5 + task["door"] / 1000

    register_doors("Doors", judge)
    env = clagent.make_env("Doors")
    rows = train("tasks=[Doors]", f"algorithm.adv_estimator={estimator}", "steps_per_task=3").rows()[1:]
    assert all(row["train/unscored"] > 0 and row["train/reward"] >= 0.5 for row in rows)


def test_a_judge_that_is_down_stops_the_run(train):
    register_doors("Doors", lambda task, answer: asyncio.sleep(60), reward_timeout=0.01)
    with pytest.raises(clagent.RunError, match="Is its judge down"):
        train("tasks=[Doors]")


@pytest.mark.parametrize("wanted", ["Up", "Down"])
def test_a_strands_agent_learns_what_its_reward_wants(wanted, train):
    register_doors("Doors", lambda task, answer: float(answer == wanted))
    run = train("tasks=[Doors]", "steps_per_task=5", "test_freq=0")
    assert run.results["success"][1][0] == 1 and run.rows()[-1]["train/success"] > run.rows()[1]["train/success"]
    with closing(clagent.strands_model(run.folder, ["actor_rollout_ref.rollout.response_length=3"])) as model:
        assert Agent(model=model, callback_handler=None)("Door 1?").metrics.accumulated_usage["outputTokens"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda task, answer: None}, "finite number"),
        ({"factory": lambda model: Agent(model=OpenAIModel(model_id="unused"))}, "the model that it is given"),
        ({"factory": lambda model: clagent.build_agent(model, "window")}, "memory from the run"),
    ],
)
def test_a_mistake_in_an_agent_is_named(options, message, train):
    register_doors("Broken", **options)
    with pytest.raises(clagent.InputError, match=message):
        train("tasks=[Broken]")


def test_a_hosted_model_drives_an_agent_with_a_memory():
    replies = iter([f"<think>need it</think>{clagent.tool_call('peek', door=n)}" for n in (1, 2)] + ["Both."])
    with serving(lambda request: chat(next(replies))) as server:
        with closing(clagent.strands_model("big", ["sampler=openai", f"endpoint.url={server.url}/v1"])) as model:
            assert str(clagent.build_agent(model, "mem1", [peek])("Doors 1 and 2?")).strip() == "Both."
        last = [message["content"] for message in server.seen[-1].body["messages"]]
    assert len(last) == 4 and last[-1] == "<tool_response>blue</tool_response>" and "red" not in last[2]
