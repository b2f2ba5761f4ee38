"""`sampler=openai` against a loopback server that misbehaves on cue. `test_vllm.py` has it against a real one."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import clagent
from clagent.stream.load import evaluate, export_adapter

KEY = "sk-only-for-this-test"
WINNERS = {"red": "Up", "blue": "Down", "cat": "Left", "dog": "Right"}


def winning(body):
    action = WINNERS.get(body["messages"][-1]["content"].split()[-1], "Up")
    message = {"content": f"<think>easy</think><answer>{action}</answer> and more"}
    return 200, {}, {"choices": [{"message": message}], "usage": {"total_tokens": 10}}


def reply(ending="stop", **message):
    return 200, {}, {"choices": [{"message": message, "finish_reason": ending}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((time.monotonic(), self.headers["Authorization"], body))
        status, headers, answer = self.server.answer(body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data), "Content-Type": "application/json"}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.answer = [], winning
        running.words = [
            *("sampler=openai", f"endpoint.url=http://127.0.0.1:{running.server_port}/v1", "model_path=big:8b"),
            *("method=replay", "agent_proxy={reply_mode:auto,turn_notes:false}", "tasks=[Colours,Animals]"),
            *("es_manager.train={env_groups:2,group_size:2}", "steps_per_task=2", "test_freq=0", "trainer.logger=[]"),
            *(f"es_manager.{split}={{env_groups:4,group_size:1}}" for split in ("val", "test")),
            "endpoint.concurrency=3",
        ]
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def hosted(server, train, blank, tmp_path):
    return lambda *words: clagent.train(blank, [*server.words, *words], tmp_path / "run")


def test_replay_shows_won_episodes_to_a_hosted_model(server, hosted, tmp_path):
    run = hosted()
    assert run.results["success"] == [[1, 1]] * 3 and run.results["reply_mode"] == "free"
    assert run.rows()[1]["perf/total_num_tokens"] == 4 * 10
    (_, key, first), last = server.seen[0], server.seen[-1][2]
    assert (key, first["model"]) == (f"Bearer {KEY}", "big:8b")
    assert [message["role"] for message in last["messages"]].count("assistant") == 3 < len(first["messages"]) + 3
    assert last["messages"][2]["content"].endswith("</answer>")
    assert evaluate(run.folder)["success"] == [1, 1] and len(server.seen[-1][2]["messages"]) == 8
    with pytest.raises(clagent.InputError, match="no adapter"):
        export_adapter(run.folder, tmp_path / "adapter")


def test_requests_are_concurrent_and_bounded(server, hosted):
    flying, counts = set(), []

    def slow(body):
        flying.add(threading.get_ident())
        counts.append(len(flying))
        time.sleep(0.05)
        flying.remove(threading.get_ident())
        return winning(body)

    server.answer = slow
    hosted("method=frozen", "tasks=[Colours]")
    assert 1 < max(counts) <= 3


def test_a_rate_limit_is_waited_out(server, hosted):
    server.answer = lambda body: (429, {"Retry-After": 2}, {}) if len(server.seen) == 1 else winning(body)
    assert hosted("endpoint.concurrency=1").results["final_average"] == 1
    (asked, _, first), (again, _, second) = server.seen[:2]
    assert first == second and again - asked >= 2


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (lambda body: (503, {"Retry-After": 0.01}, {"error": f"down, {KEY}"}), r"503.*down, \[key\]"),
        (lambda body: time.sleep(2) or winning(body), "no answer in 2 attempts: Request timed out"),
        (lambda body: (200, {}, {"choices": 7}), "unexpected answer"),
        (lambda body: (200, {}, {"error": f"busy, {KEY}"}), r"no reply in it.*busy, \[key\]"),
        (lambda body: reply(content=None, ending="content_filter"), r"Animals, problem \d+.*2 attempts, a filtered"),
    ],
    ids=["error", "silence", "nonsense", "error as 200", "filter"],
)
def test_a_failing_server_stops_the_run_and_it_resumes(server, hosted, tmp_path, trouble, message):
    def failing(body):
        return trouble(body) if any((tmp_path / "run/checkpoints").iterdir()) else winning(body)

    server.answer = failing
    with pytest.raises(clagent.RunError, match=message):
        hosted("endpoint.retries=1", "endpoint.timeout=1")
    server.answer = winning
    assert [row["step"] for row in clagent.resume(tmp_path / "run").rows()] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "trouble",
    [reply(content=""), reply(content=None, reasoning="Hm."), reply("error", content="<ans"), reply(refusal="No.")],
    ids=["empty", "only reasoning", "failed", "refused"],
)
def test_what_is_no_reply_is_asked_for_again(server, hosted, trouble):
    server.answer = lambda body: trouble if len(server.seen) in (1, 2) else winning(body)
    assert hosted("endpoint.concurrency=1", "method=frozen", "tasks=[Colours]").results["success"] == [[1]] * 2
    bodies = [body for _, _, body in server.seen[:3]]
    assert len({str(body["messages"]) for body in bodies}) == 1 and len({body["seed"] for body in bodies}) == 3


@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("place", ["reasoning_content", "reasoning", "closing tag", "both tags", "hidden"])
def test_a_right_answer_counts_wherever_the_reasoning_is(server, hosted, place, think):
    def reasoning(body):
        answer = "So: " + winning(body)[2]["choices"][0]["message"]["content"].partition("</think>")[2]
        thought = "Is it <answer>Nowhere</answer>? No."
        inline = {"closing tag": f"{thought}</think>\n", "both tags": f"<think>{thought}</think>", "hidden": ""}
        return reply(content=inline[place] + answer) if place in inline else reply(content=answer, **{place: thought})

    server.answer = reasoning
    assert hosted("tasks=[Colours]", f"agent_proxy.enable_think={think}").results["success"] == [[1]] * 2
    assert ("Nowhere" in str(server.seen[-1][2])) == (think and place != "hidden")  # in the replayed examples


@pytest.mark.parametrize("opening", ["<think>", ""], ids=["own thought", "the template's"])
def test_replies_that_are_cut_off_are_counted(server, hosted, opening):
    def running_out(body):
        if body["messages"][-1]["content"].split()[-1] in ("red", "blue"):
            return reply("length", content=winning(body)[2]["choices"][0]["message"]["content"])  # after its answer
        return reply("length", content=f"{opening}Perhaps <answer>Left</answer>, or")

    server.answer = running_out
    run = hosted("method=frozen", "steps_per_task=1")
    assert run.results["success"][-1] == [1, 0]
    assert [measures["cut_short"] for measures in run.results["measures"][-1]] == [0, 1]
    assert "Animals: up to 100% of the test episodes had a reply cut off" in repr(run)


def test_a_run_stops_if_nearly_all_are_cut_off(server, hosted):
    server.answer = lambda body: reply("length", content=None, reasoning_content="Let me thi")
    with pytest.raises(clagent.RunError, match=r"8 of the last 8 replies were cut off.*response_length"):
        hosted()
    assert len(server.seen) == 8


def test_a_prompt_that_is_too_long_loses_its_oldest_turns(server, hosted):
    refusal = 400, {}, {"error": {"code": "context_length_exceeded"}}
    server.answer = lambda body: refusal if len(body["messages"]) > 4 else winning(body)
    assert hosted().results["final_average"] == 1
    assert {len(body["messages"]) for _, _, body in server.seen} == {2, 4, 6, 8}


@pytest.mark.parametrize(("status", "code"), [(401, 2), (404, 1)])
@pytest.mark.slow
def test_the_key_reaches_no_file_and_no_message(server, cli, blank, toys, tmp_path, status, code):
    server.answer = lambda body: (status, {}, {"error": f"Incorrect key {KEY}"})
    done = cli("run", blank, *server.words, f"plugins=[{toys}]", "--out", tmp_path)
    assert done.returncode == code and str(status) in done.stderr and KEY not in done.stderr + done.stdout
    assert (tmp_path / "notebook.ipynb").exists()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("word", "package", "extra"),
    [("sampler=vllm", "vllm", "vllm"), ("learner=fsdp", "ray", "ray"), ("learner=verl", "verl", "verl")],
)
def test_a_missing_extra_is_one_line(train, monkeypatch, word, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(clagent.InputError, match=rf'^This needs {package}\..*pip install -e "\.\[{extra}\]"$'):
        train(word)
