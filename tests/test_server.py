"""`clagent serve` in a process of its own, with the real clients and a tiny model."""

import os
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import httpx
import openai
import pytest
from strands import Agent, tool
from strands.models.openai import OpenAIModel

import clagent

WAYS = ["Up", "Down", "Left", "Right"]


@pytest.fixture(scope="module")
def serving(cli, tiny, minilm):
    @contextmanager
    def start(folder, *words, key=""):
        command = [*cli.command, "serve", str(folder), f"model_path={tiny}", "sft.lr=0.01", *words, "--port", "0"]
        command += ["actor_rollout_ref.rollout={response_length:64,kv_cache_mb:16}"]
        variables = os.environ | {"CLAGENT_API_KEY": key}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as process:
            try:
                said = ""
                while not (found := re.search(r"http://127\.0\.0\.1:\d+/v1", said)):
                    said += (line := process.stderr.readline())
                    assert line, said
                client = openai.OpenAI(base_url=found[0], api_key=key or "none", max_retries=0)
                client.process = process
                yield client
            finally:
                process.terminate()
                assert "Traceback" not in (log := process.communicate(timeout=60)[1]), log

    return start


@pytest.fixture(scope="module")
def client(serving, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served") / "support", key="secret") as client:
        yield client
    assert client.process.returncode == 0


def ask(client, text, **options):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **options)


def post(client, path, **body):
    return client.post(path, body=body, cast_to=object)


def test_the_openai_client_asks_streams_and_gives_feedback(client):
    assert [model.id for model in client.models.list()] == ["support"]
    whole = ask(client, "Sokoban", max_tokens=5)
    chunks = list(ask(client, "Sokoban", max_completion_tokens=5, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == whole.choices[0].message.content
    assert (chunks[-1].usage, chunks[-2].choices[0].finish_reason) == (whole.usage, "length")
    first = list(ask(client, "Which way?", stream=True, extra_body={"choices": WAYS}))[1]
    right = WAYS[WAYS.index(first.choices[0].delta.content) - 1]
    post(client, "feedback", id=first.id, correction=right)
    assert ask(client, "Which way?", extra_body={"choices": WAYS}).choices[0].message.content == right
    assert post(client, "forget", id=first.id) == {"seen": False}


def test_a_strands_agent_calls_its_tool_and_answers(client):
    """The tiny model cannot write a call, so each reply has one choice."""

    def reply_next(text):
        model.update_config(params={"extra_body": {"choices": [text]}})

    @tool
    def find(order: int) -> str:
        """Finds an order."""
        reply_next(f"Order {order} is in Leeds.")
        return "Leeds"

    model = OpenAIModel(client_args={"base_url": client.base_url, "api_key": "secret"}, model_id="any")
    reply_next('<tool_call>{"name": "find", "arguments": {"order": 7}}</tool_call>')
    assert str(Agent(model, tools=[find], callback_handler=None)("Where is it?")).strip() == "Order 7 is in Leeds."


@pytest.mark.parametrize(
    ("path", "request_", "status", "cause"),
    [
        ("models", {"headers": {"authorization": "Bearer wrong"}}, 401, "key"),
        ("feedback", {"headers": {"origin": "http://localhost:1"}}, 403, "web pages"),
        ("feedback", {"content": b" " * 4_000_001}, 413, "4,000,000"),
        ("feedback", {"content": b"{", "headers": {"content-type": "application/json"}}, 400, "JSON"),
        ("feedback", {"content": b"[" * 100_000, "headers": {"content-type": "application/json"}}, 400, ""),
        ("feedback", {"json": {"id": "nobody", "reward": 1}}, 404, "no exchange"),
        ("feedback", {"json": {"id": "nobody", "rewrd": 1}}, 400, "reward"),
        ("chat/completions", {"json": {}}, 400, "messages"),
        ("chat/completions", {"json": {"messages": [{"role": "pilot", "content": "Hi"}]}}, 400, "role"),
        ("chat/completions", {"json": {"messages": [{"role": "user", "content": "Hi"}], "n": 2}}, 400, "n"),
        ("chat/completions", {"json": {"messages": [{"role": "user", "content": "Up " * 99_999}]}}, 400, "max_model"),
        ("rollback", {}, 400, "nothing to roll back"),
        ("embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_a_bad_request_gets_openais_form_of_error(client, path, request_, status, cause):
    headers = {"authorization": "Bearer secret"} | request_.get("headers", {})
    response = httpx.post(f"{client.base_url}{path}", **request_ | {"headers": headers}, trust_env=False)
    assert response.status_code == status and cause in response.json()["error"]["message"]


@pytest.mark.slow
def test_no_acknowledged_feedback_is_lost_when_the_server_is_killed(serving, tmp_path):
    rng, numbers = random.Random(0), count()
    acknowledged, versions = {}, [0]

    def give_feedback(client):
        with suppress(openai.APIConnectionError):
            while True:
                id = ask(client, f"Bandit {(number := next(numbers))}", extra_body={"choices": WAYS}).id
                post(client, "feedback", id=id, reward=number, correction="Left")
                acknowledged[id] = number

    def learn(client):
        with suppress(openai.APIConnectionError):
            while True:
                if (report := post(client, "learn", retry=True))["kept"]:
                    versions.append(report["attempt"])

    for round in range(int(os.environ.get("CLAGENT_KILLS", 3))):
        words = ["online={epochs:1,tolerance:1}"]
        with serving(tmp_path / "agent", *words) as client, ThreadPoolExecutor(17) as pool:
            jobs = [pool.submit(job, client) for job in [learn] + [give_feedback] * 16]
            enough, deadline = (len(acknowledged) + 10, len(versions) + round % 2), time.monotonic() + 120
            while (len(acknowledged) < enough[0] or len(versions) < enough[1]) and time.monotonic() < deadline:
                time.sleep(0.05)
            time.sleep(rng.uniform(0, 2))
            client.process.kill()
        assert [job.result() for job in jobs] == [None] * 17
        with clagent.open_agent(tmp_path / "agent") as agent:
            assert agent.exchanges.reward[list(acknowledged)].to_dict() == acknowledged
            assert agent.version >= versions[-1] and agent.ask("Bandit", WAYS).text == "Left"
    assert len(versions) > 1 and len(acknowledged) >= 30
