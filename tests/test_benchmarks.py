"""The four benchmarks, on files of our own in their formats, against a loopback server."""

import base64
import hashlib
import io
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from matplotlib.figure import Figure
from servers import chat, serving

import clagent
from clagent.benchmark.base import load_items
from clagent.cli.main import main
from clagent.config.agents import Benchmark
from clagent.report.write import write_report

CAPITALS = {"Quuxland": "Zorbville", "Frobnia": "Plimton", "Wibblia": "Grelt"}


def model(request):
    """Knows two capitals, reads `answer=` from whatever it is shown, and as a judge looks for the true answer."""
    text = "\n".join(message["content"] for message in request.body["messages"])
    if request.body["model"] == "judge":
        case = json.loads(request.body["messages"][-1]["content"])
        return chat(f"correct: {'yes' if case['true_answer'] in case['reply'] else 'no'}")
    if "times" in text and "<tool_response>" not in text:
        return chat(clagent.tool_call("calculate", expression="6 * 7"))
    known = {"Quuxland": "Zorbville", "Frobnia": "the town of Plimton"}
    found = re.search(r"(?:answer=|<tool_response>)(\w+)", text)
    answer = found[1] if found else next((known[land] for land in known if land in text), "Not mentioned")
    label = (
        "FINAL ANSWER:" if "FINAL" in text else "Confidence: 90%\nExact Answer:" if "Exact" in text else "最终答案："
    )
    return chat(answer if "conversation" in text else f"{label} {answer}")


@pytest.fixture
def server():
    with serving(model) as running:
        running.words = ["sampler=openai", f"endpoint.url={running.url}/v1", "endpoint.retries=0", "trainer.logger=[]"]
        running.judge = ["benchmark.judge_model=judge", f"benchmark.judge_url={running.url}/v1"]
        yield running


@pytest.fixture
def answer(server, tmp_path):
    def run(name, path, *words):
        return clagent.train(name, [*server.words, f"benchmark.path={path}", *words], tmp_path / "run")

    with mock.patch.object(clagent.Run, "plot"):
        yield run


def score(capsys, *words):
    capsys.readouterr()
    assert main(["score", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def gaia(root, kind="jsonl"):
    folder = root / "GAIA" / "2023" / "validation"
    folder.mkdir(parents=True)
    (folder / "a.txt").write_text("answer=txt")
    (folder / "b.csv").write_text("note\nanswer=csv\n")
    pd.DataFrame({"note": ["answer=xlsx"]}).to_excel(folder / "c.xlsx")
    figure, page = Figure(), io.BytesIO()
    figure.text(0.1, 0.5, "answer=pdf")
    figure.savefig(page, format="pdf")
    (folder / "d.pdf").write_bytes(page.getvalue())
    rows = [
        (name[0], "What does it say?", 1, name[2:], name) for name in ("a.txt", "b.csv", "c.xlsx", "d.pdf", "e.txt")
    ]
    rows += [("f", "Six times seven?", 2, "42", ""), ("g", "Who knows?", 3, "Ann", "")]
    table = pd.DataFrame(rows, columns=["task_id", "Question", "Level", "Final answer", "file_name"])
    table["Annotator Metadata"] = [{"Steps": "1. Read.", "Number of steps": "1"}] * len(table)
    if kind == "jsonl":
        table.to_json(folder / "metadata.jsonl", orient="records", lines=True)
    else:
        table.astype({"Level": str}).to_parquet(folder / "metadata.parquet")
    return folder


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_gaia_counts_errors_apart_and_a_resume_tries_only_those(kind, answer, server, tmp_path, capsys):
    folder = gaia(tmp_path, kind)
    results = (run := answer("gaia", tmp_path / "GAIA")).results
    assert (results["right"], results["wrong"], results["errors"]) == (5, 1, 1)
    assert results["by_level"] == {"1": 0.8, "2": 1, "3": 0} and "e.txt does not exist" in repr(run)
    scored = score(capsys, "gaia", folder / f"metadata.{kind}", run.folder / "submission.jsonl")
    assert scored["accuracy"] == 5 / 7 and scored["correct"] == dict.fromkeys("abcdf", True) | dict.fromkeys(
        "eg", False
    )

    attachment = Path(results["inputs"]["benchmark.attachments.b"]["path"])
    content = attachment.read_bytes()
    attachment.write_bytes(b"another version")
    with pytest.raises(clagent.InputError, match=f"{attachment.name} has changed"):
        clagent.resume(run.folder)
    attachment.write_bytes(content)
    (folder / "e.txt").write_text("answer=txt")
    server.seen.clear()
    assert clagent.resume(run.folder).results["right"] == 6 and len(server.seen) == 1


def test_levels_a_missing_column_and_the_hub(answer, server, tmp_path):
    folder = gaia(tmp_path)
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(tmp_path / "GAIA")) as download:
        assert answer("gaia", "hf:some/GAIA", "benchmark.levels=[2]").results["accuracy"] == 1
    assert download.call_args.kwargs == {"repo_type": "dataset", "allow_patterns": "2023/validation/*"}
    (path := folder / "metadata.jsonl").write_text(path.read_text().replace("Question", "Asked"))
    with pytest.raises(clagent.InputError, match="no question column"):
        clagent.train("gaia", [*server.words, f"benchmark.path={path}"])


def encrypted(root, name, canary="a canary 26b5c67b"):
    key = b"a canary 26b5c67b" if name == "xbench" else hashlib.sha256(b"a canary 26b5c67b").digest()

    def hidden(text):
        return base64.b64encode(bytes(byte ^ key[n % len(key)] for n, byte in enumerate(text.encode()))).decode()

    rows = [
        (n + 1, hidden(f"What is the capital of {land}?"), hidden(town))
        for n, (land, town) in enumerate(CAPITALS.items())
    ]
    table = pd.DataFrame(rows, columns=["id", "prompt" if name == "xbench" else "problem", "answer"]).assign(
        canary=canary
    )
    table.iloc[:, int(name != "xbench") :].to_csv(root / f"{name}.csv", index=False, encoding="utf-8-sig")
    return root / f"{name}.csv"


def leaks(folder):
    text = "".join(path.read_bytes().decode(errors="replace") for path in folder.rglob("*") if path.is_file())
    return [word for word in [*CAPITALS, *CAPITALS.values()] if word in text]


@pytest.mark.slow
def test_browsecomp_in_its_notebook_is_judged_and_leaves_no_plain_text(server, cli, tmp_path, capsys):
    path, out = encrypted(tmp_path, "browsecomp"), tmp_path / "run"
    done = cli("run", "browsecomp", *server.words, *server.judge, f"benchmark.path={path}", "--out", out, "--json")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results["accuracy"] == 2 / 3 and results["calibration_error"] == pytest.approx(0.9 - 2 / 3)
    assert "2 right, 1 wrong" in (out / "notebook.ipynb").read_text() and not leaks(out)
    assert score(capsys, "browsecomp", path, out / "predictions.jsonl")["correct"] == {
        "0": True,
        "1": False,
        "2": False,
    }
    assert score(capsys, "browsecomp", path, out / "predictions.jsonl", *server.judge)["accuracy"] == 2 / 3


@pytest.mark.parametrize(
    "cells",
    [
        ("0.8", "1E-02", "NaN"),
        ("0.8", "0.01", "\nTotal,,1.81"),
        ("80", "1", "100"),
        ("80%", "1 %", ""),
        ('"0,8"', ".01", "1"),
    ],
)
def test_a_column_of_confidences_sets_the_calibration_error(cells, tmp_path, capsys):
    path, ours = encrypted(tmp_path, "browsecomp"), tmp_path / "ours.csv"
    text = "id,prediction,Confidence\n0,Zorbville,{}\n1,Nowhere,{}\n2,Grelt,{}\n"
    ours.write_text(text.format(*cells))
    assert score(capsys, "browsecomp", path, ours)["calibration_error"] == pytest.approx((0.2 + 0.01 + 0) / 3)
    ours.write_text(text.format("high", *cells[1:]))
    assert main(["score", "browsecomp", str(path), str(ours)]) == 2
    assert "confidence is not a number" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["by column", "beside another table"])
def test_an_empty_confidence_leaves_the_stated_one(layout, tmp_path, capsys):
    path, ours = encrypted(tmp_path, "browsecomp"), tmp_path / "ours.json"
    replies = ["Zorbville", "Exact Answer: Nowhere\nConfidence: 30%", "Grelt"]
    frame = pd.DataFrame({"id": [0, 1, 2], "answer": replies, "confidence": [0.8, None, None]})
    beside = f'{{"results": {frame.to_json(orient="records")}, "errors": [{{"kind": "late"}}]}}'
    ours.write_text(frame.to_json() if layout == "by column" else beside)
    assert main(["score", "browsecomp", str(path), str(ours), "--json"]) == 0
    said = capsys.readouterr()
    assert json.loads(said.out)["calibration_error"] == pytest.approx((0.2 + 0.3 + 0) / 3)


def test_xbench_repeats_and_keeps_text_on_request(answer, server, tmp_path):
    run = answer("xbench", encrypted(tmp_path, "xbench"), *server.judge, "benchmark={repeats:3,keep_text:true}")
    assert [run.results[key] for key in ("right", "best_of_n", "majority")] == [6, 2 / 3, 2 / 3]
    assert len({request.body["seed"] for request in server.seen if request.body["model"] != "judge"}) == 9
    assert "Zorbville" in leaks(run.folder)


@pytest.mark.parametrize(("towns", "majority"), [("Ulm Ulm Ulm", 0), ("Ulm Bonn Graz", 1)])
def test_xbenchs_majority_is_of_answers_and_not_of_wordings(towns, majority, answer, server, tmp_path):
    named = enumerate([*towns.split(), "Zorbville", "Zorbville"])

    def wordy(request):
        if request.body["model"] != "judge":
            return chat("After {} searches I would say {}".format(*next(named)))
        town = json.loads(request.body["messages"][-1]["content"])["reply"].split()[-1]
        return chat(f"final answer: {town}\nSo it reads.\ncorrect: {'yes' if town == 'Zorbville' else 'no'}")

    server.answer = wordy
    path = encrypted(tmp_path, "xbench")
    path.write_text("\n".join(path.read_text().splitlines()[:2]))
    run = answer("xbench", path, *server.judge, "benchmark={repeats:5,concurrency:1}")
    assert (run.results["right"], run.results["majority"]) == (2, majority) and not leaks(run.folder)


@pytest.mark.parametrize("name", ["browsecomp", "xbench"])
@pytest.mark.parametrize("canary", ["BIG-BENCH 4c2d", "another", ""])
def test_a_wrong_canary_is_named(name, canary, answer, tmp_path):
    with pytest.raises(clagent.InputError, match="canary is wrong"):
        answer(name, encrypted(tmp_path, name, canary))


def test_an_unreadable_verdict_is_an_error_and_costs_no_answer(answer, server, tmp_path):
    server.answer = lambda request: chat("Hm, Plimton.") if request.body["model"] == "judge" else model(request)
    run = answer("browsecomp", encrypted(tmp_path, "browsecomp"), *server.judge)
    assert (run.results["right"], run.results["errors"]) == (1, 2) and "verdict cannot be read" in repr(run)
    server.answer, server.seen = model, []
    assert clagent.resume(run.folder).results["right"] == 2
    assert [request.body["model"] for request in server.seen] == ["judge", "judge"] and not leaks(run.folder)


def test_a_server_that_dies_stops_the_run_and_finished_answers_are_kept(answer, server, tmp_path):
    server.answer = lambda request: model(request) if len(server.seen) == 1 else (503, {}, request.body)
    with pytest.raises(clagent.RunError, match=r"The server at .* 503.*kept"):
        answer("browsecomp", encrypted(tmp_path, "browsecomp"), *server.judge, "benchmark.concurrency=1")
    assert not leaks(tmp_path / "run")
    server.answer, server.seen = model, []
    assert clagent.resume(tmp_path / "run").results["right"] == 2
    assert not any("Quuxland" in str(request.body) for request in server.seen)


def test_a_failing_search_api_and_one_bad_question_are_errors(answer, server, tmp_path):
    def searching(request):
        text = str(request.body)
        if request.body is None or "Frobnia" in text:
            return 401 if request.body is None else 500, {}, {}
        return (
            chat(clagent.tool_call("search", query="capital"))
            if "Wibblia" in text and "<tool_response>" not in text
            else model(request)
        )

    server.answer, tools = searching, ["benchmark.tools=[search]", f"tools.search_url='{server.url}/find?q={{query}}'"]
    run = answer("browsecomp", encrypted(tmp_path, "browsecomp"), *tools, *server.judge)
    assert (run.results["right"], run.results["wrong"], run.results["errors"]) == (1, 0, 2)
    assert "with 500" in run.results["causes"][0] and "tools.search_url fails" in run.results["causes"][1]


def test_a_judge_that_is_added_later_marks_the_same_replies(answer, server, tmp_path):
    with pytest.warns(clagent.ClagentWarning, match="only exact answers"):
        run = answer("browsecomp", encrypted(tmp_path, "browsecomp"))
    assert run.results["right"] == 1
    server.seen.clear()
    assert clagent.resume(run.folder, overrides=server.judge).results["right"] == 2
    assert "judged by judge" in repr(run) and {request.body["model"] for request in server.seen} == {"judge"}


def sums(root, count):
    rows = ({"task_id": f"t{n}", "Question": f"Sum {n}?", "Final answer": "7", "Level": 1} for n in range(count))
    (root / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root / "metadata.jsonl"


def ended(ending, **message):
    return 200, {}, {"choices": [{"finish_reason": ending, "message": message}]}


def test_no_reply_is_an_error_and_a_cut_off_reply_is_counted(answer, server, tmp_path):
    replies = [
        ended("stop", content=""),
        ended("error", content="FINAL"),
        ended("length", content=None, reasoning_content="FINAL ANSWER: 7, or"),
        ended("length", content="It is about"),
        ended("stop", content="FINAL ANSWER: 8? No.</think>7"),
        *[ended("content_filter", content=None)] * 5,
    ]
    server.answer = lambda request: replies[int(re.search(r"Sum (\d+)", str(request.body))[1])]
    results = (run := answer("gaia", sums(tmp_path, 10), "benchmark.concurrency=1")).results
    assert [results[key] for key in ("right", "wrong", "errors", "cut_short")] == [1, 1, 8, 2 / 3]
    replies[:] = [chat("7")] * 10
    assert [clagent.resume(run.folder).results[key] for key in ("right", "errors", "cut_short")] == [9, 0, 0.1]


def test_an_error_that_names_the_server_is_stored_without_its_secret(answer, server, tmp_path):
    secret = "a1b2c3d4e5f6g7h8"
    server.answer = lambda request: ended("stop", content="") if "Sum 0" in str(request.body) else chat("7")
    run = answer("gaia", sums(tmp_path, 2), f"endpoint.url={server.url}/{secret}/v1")
    assert "/REDACTED/v1" in run.results["causes"][0]
    assert not [path for path in run.folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("count", [3, 60])
def test_a_benchmark_stops_if_nearly_all_replies_are_cut_off(count, answer, server, tmp_path):
    server.answer = lambda request: ended("length", content="Let me thi")
    with pytest.raises(clagent.RunError, match="replies were cut off"):
        answer("gaia", sums(tmp_path, count), "benchmark.concurrency=1")
    assert len(server.seen) < 60


def test_a_judge_may_take_no_temperature(answer, server, tmp_path):
    refusal = 400, {}, {"error": {"message": "Unsupported value for 'temperature'.", "param": "temperature"}}
    server.answer = lambda request: (
        refusal if request.body["model"] == "judge" and "temperature" in request.body else model(request)
    )
    results = answer("browsecomp", encrypted(tmp_path, "browsecomp"), *server.judge, "benchmark.concurrency=1").results
    assert (results["right"], results["errors"]) == (2, 0)
    judged = ["temperature" in request.body for request in server.seen if request.body["model"] == "judge"]
    assert judged == [True, False, False]


def test_replies_of_a_run_whose_judge_refused_its_key_do_not_pass_to_another_run(answer, server, tmp_path):
    server.answer = lambda request: (401, {}, {}) if request.body["model"] == "judge" else chat("Nowhere")
    for message in "did not accept the key", "holds another run":
        with pytest.raises(clagent.InputError, match=message):
            answer("browsecomp", encrypted(tmp_path, "browsecomp"), *server.judge)


def test_a_search_that_fails_once_costs_no_question(answer, server, tmp_path):
    def searching(request):
        if request.body is None:
            return (400, {}, {}) if request.path.endswith("odd") else (200, {}, [{"url": "u", "text": "answer=7"}])
        asked = str(request.body).count("<tool_response>")
        return chat(clagent.tool_call("search", query=["odd", "plain"][asked]) if asked < 2 else "7")

    server.answer, tools = searching, ["benchmark.tools=[search]", f"tools.search_url='{server.url}/find?q={{query}}'"]
    results = answer("gaia", sums(tmp_path, 1), *tools).results
    assert (results["right"], results["tool_errors"]) == (1, 1)


@pytest.mark.parametrize("kind", ["blocking", "async"])
def test_a_tool_that_hangs_costs_one_question(kind, answer, server, tmp_path):
    released = threading.Event()

    def blocking() -> str:
        """Never ends."""
        released.wait()

    async def awaiting() -> str:
        """Never ends, and blocks the event loop."""
        released.wait()

    tool = blocking if kind == "blocking" else awaiting
    clagent.register_agent(kind)(lambda model: clagent.build_agent(model, tools=[tool]))
    server.answer = lambda request: chat(clagent.tool_call(tool.__name__) if "Sum 0" in str(request.body) else "7")
    try:
        words = f"benchmark={{agent:{kind},concurrency:1}}", "tools.timeout=0.4"
        results = answer("gaia", sums(tmp_path, 2), *words).results
    finally:
        released.set()
    assert (results["right"], results["errors"]) == (1, 1) and "no result in 2.4 s" in results["causes"][0]


def test_a_tool_that_hangs_does_not_keep_the_process_alive():
    code = """
import asyncio, threading
from clagent.agents.build import start_agent
entered = threading.Event()
class Agent:
    async def invoke_async(self, prompt):
        await asyncio.to_thread(lambda: entered.set() or threading.Event().wait())
start_agent(Agent(), "")
entered.wait()"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def locomo(root, nested):
    chatter = [{"speaker": "Bo", "dia_id": f"D1:{n}", "text": f"The weather was grey on day {n}."} for n in range(2, 9)]
    talk = {"speaker_a": "Ann", "speaker_b": "Bo", "session_1_date_time": "8 May", "session_1_summary": "Nothing."}
    talk["session_1"] = [{"speaker": "Ann", "dia_id": "D1:1", "text": "My dog's name: answer=Rex"}, *chatter]
    qa = [{"question": "What is the name of Ann's dog?", "answer": "Rex", "evidence": ["D1:1"], "category": 4}]
    other = [{"question": "What is the name of Cy's dog?", "adversarial_answer": "Rex", "evidence": [], "category": 5}]
    samples = [(talk, qa), (talk | {"session_1": chatter}, other)]
    (root / "locomo").mkdir()
    if nested:
        listed = [
            {"sample_id": f"conv-{n}", "conversation": conversation, "qa": asked}
            for n, (conversation, asked) in enumerate(samples)
        ]
        (root / "locomo" / "locomo10.json").write_text(json.dumps(listed))
    for n, (conversation, asked) in enumerate([] if nested else samples):
        (root / "locomo" / f"{n}.json").write_text(json.dumps(conversation | {"qa": asked}))
    return root / "locomo"


@pytest.mark.parametrize(
    ("memory", "f1", "recall"), [("full", 1, 1), ("window", 0.5, 0), ("mem0", 1, 1), ("graph", 1, 1)]
)
def test_locomo_gives_each_conversation_a_memory_of_its_own(memory, f1, recall, answer, server, minilm, tmp_path):
    words = [f"memory={memory}", *[f"{memory}.top_k=1"] * (memory in ("mem0", "graph"))]
    results = answer("locomo", locomo(tmp_path, nested=memory == "full"), *words).results
    assert (results["f1"], results["evidence_recall"]) == (f1, recall)
    assert ("day 8" in str(server.seen[0].body)) == (memory in ("full", "window"))


def test_locomos_real_evidence_is_found_however_it_is_spelt(data):
    items = load_items(Benchmark(name="locomo", path=str(data / "locomo" / "locomo_first5.json")))
    cited = {item.question: len(item.evidence) for item in items}
    assert len(items) == 999 and sum(not item.evidence for item in items) == 2
    assert cited["What did Melanie paint recently?"] == 2  # "D8:6; D9:17"
    assert cited["What authors has Tim read books from?"] == 7  # one is "D:11:26"


def test_a_registered_agent_answers_with_a_trained_checkpoint(train, tmp_path):
    trained, asked = train("tasks=[Colours]", "method=rehearsal"), []

    @clagent.register_agent("Curious")
    def curious(model):
        asked.append(model.completer.completer.completer._sampler.policy.adapters.trainable())
        return clagent.build_agent(model)

    words = [f"benchmark={{path:'{gaia(tmp_path)}',levels:[2,3],agent:Curious,checkpoint:'{trained.folder}'}}"]
    run = clagent.train(
        "gaia", [*words, "actor_rollout_ref.rollout={response_length:4,kv_cache_mb:16}"], tmp_path / "run"
    )
    assert (run.results["wrong"], run.results["errors"]) == (2, 0)
    assert all(weight.abs().sum() > 0 for weight in asked[0].values())
    (comparison,) = write_report([run.folder], tmp_path / "report")["comparisons"]
    assert [group["label"] for group in comparison["groups"]] == ["rehearsal"]


def test_runs_have_episodes_and_a_report(server, tmp_path):
    path = sums(tmp_path, 4)
    for seed, wrong in enumerate(["Sum 0", "no question"]):
        server.answer = lambda request, wrong=wrong: chat("8" if wrong in str(request.body) else "7")
        clagent.train("gaia", [*server.words, f"benchmark.path={path}", f"seed={seed}"], tmp_path / "runs" / str(seed))
    (lost,) = clagent.show_episodes(tmp_path / "runs/0", success=False).episodes
    assert lost["turns"][0]["reply"] == "8" and len(clagent.show_episodes(tmp_path / "runs/0").episodes) == 4
    (comparison,) = write_report([tmp_path / "runs"], tmp_path / "report")["comparisons"]
    (group,) = comparison["groups"]
    assert group["seeds"] == [0, 1] and group["measures"]["accuracy"]["mean"] == 0.875
    assert "gaia: 4 questions" in (tmp_path / "report/report.md").read_text()


def test_a_report_pools_runs_by_the_judge_that_marked_them_last(server, tmp_path):
    words = [*server.words, f"benchmark.path={encrypted(tmp_path, 'browsecomp')}"]
    with mock.patch.object(clagent.Run, "plot"):
        clagent.train("browsecomp", [*words, *server.judge, "seed=0"], tmp_path / "runs/0")
        with pytest.warns(clagent.ClagentWarning, match="only exact answers"):
            clagent.train("browsecomp", [*words, "seed=1", "benchmark.concurrency=1"], tmp_path / "runs/1")
        clagent.resume(tmp_path / "runs/1", overrides=server.judge)
    (comparison,) = write_report([tmp_path / "runs"], tmp_path / "report")["comparisons"]
    assert [group["seeds"] for group in comparison["groups"]] == [[0, 1]]
    assert comparison["title"].endswith("judged by judge") and comparison["model"] is None
    (tmp_path / "report/episodes.txt").write_text(repr(clagent.show_episodes(tmp_path / "runs/1")))
    assert not leaks(tmp_path / "report")
