"""An agent in use, with a tiny model: feedback, learning, its check, rollback and forgetting."""

import json
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from strands import Agent

import clagent
from clagent.online import agent as online

pytestmark = pytest.mark.filterwarnings("ignore::clagent.ClagentWarning")
WAYS = ["Up", "Down", "Left", "Right"]
NO_MEMORY = ["memory=full"]


@pytest.fixture
def new(tiny, minilm, tmp_path):
    """Opens the test's agent, with overrides."""
    words = [f"model_path={tiny}", "sft.lr=0.01", "lora={rank:4,alpha:8}", "system.device=cpu"]
    words += ["actor_rollout_ref.rollout={response_length:12,kv_cache_mb:16}"]
    return lambda *more: clagent.open_agent(tmp_path / "agent", [*words, *more])


def teach(agent, topic, right, count=10, choices=WAYS):
    replies = [agent.ask(f"{topic} {number}", choices) for number in range(count)]
    for reply in replies:
        agent.feedback(reply.id, correction=right)
    return [reply.id for reply in replies]


def says(agent, topic):
    return agent.ask(f"{topic} 99", WAYS).text


def other_than(way):
    return WAYS[WAYS.index(way) - 1]


def test_replies_that_are_only_marked_wrong_lead_to_the_right_one(new):
    with new() as agent:
        tried = []
        for _ in WAYS:
            tried.append((reply := agent.ask("Which way is the sea?", WAYS)).text)
            agent.feedback(reply.id, reward=len(tried) == len(WAYS))
        assert sorted(tried) == sorted(WAYS) and agent.ask("Which way is the sea?", WAYS).text == tried[-1]
        assert list(agent.exchanges.learning) == ["memory only"] * 3 + ["new", "no feedback"]


@pytest.mark.parametrize(("threshold", "learning"), [(0.5, "new"), (0.8, "memory only")])
def test_success_threshold(new, threshold, learning):
    with new(f"online.success_threshold={threshold}") as agent:
        agent.feedback(agent.ask("Which way?", WAYS).id, reward=0.7)
        assert list(agent.exchanges.learning) == [learning]


def test_action_names(minilm):
    shifts = [
        clagent.make_memory("episodic", action_names=on).action_shifts("My card is lost", ["lost_card", "rates"])
        for on in (True, False)
    ]
    assert shifts[0]["lost_card"] > shifts[0]["rates"] + 10 and not shifts[1]


@pytest.mark.parametrize("method", ["baseline", "olora", "ewc", "rehearsal", "projection", "inflora", "ella", "routed"])
def test_any_method_learns_twice_and_rolls_back(new, method):
    with new(*NO_MEMORY, f"method={method}", "online.tolerance=1") as agent:
        right = other_than(first := says(agent, "Bandit"))
        teach(agent, "Bandit", right)
        assert says(agent, "Bandit") == first
        report = agent.learn()
        assert report.kept and report.recent.after > report.recent.before and says(agent, "Bandit") == right
        teach(agent, "Sokoban", right)
        report = agent.learn()
        assert report.kept and (report.old.exchanges, report.recent.exchanges, agent.version) == (2, 2, 2)
    with new(*NO_MEMORY) as agent:
        assert (agent.version, says(agent, "Bandit")) == (2, right)
        assert (agent.rollback(), agent.rollback(), says(agent, "Bandit")) == (1, 0, first)
        assert "Too little" in agent.learn().reason and agent.learn(retry=True).kept


def test_wrong_corrections_stay_out_of_the_weights(new):
    with new(*NO_MEMORY) as agent:
        teach(agent, "Bandit", right := other_than(says(agent, "Bandit")), 20)
        assert agent.learn().kept
        wrong = [agent.ask(f"Bandit {number}", WAYS).id for number in range(20, 60)]
        for id in wrong:
            agent.feedback(id, correction=other_than(right))
        report = agent.learn()
        assert not report.kept and "worse on old" in report.reason and report.old.after < report.old.before
        assert (agent.version, says(agent, "Bandit")) == (1, right)
        assert set(agent.exchanges.learning[wrong]) == {"set aside"} and not agent.forget(wrong[0])
        assert [path.name for path in sorted((agent.folder / "versions").iterdir())] == ["0", "1"]
        assert agent.plot().axes[0].lines
    with new(*NO_MEMORY, "online={tolerance:1,replay_share:0,epochs:9}") as agent:
        assert agent.learn(retry=True).kept


@pytest.mark.parametrize(("setting", "steps"), [("epochs=3", 24), ("epochs=5", 40), ("replay_share=0", 12)])
def test_epochs_and_replay_share(new, setting, steps):
    with new(*NO_MEMORY, "sft.env_groups=2", f"online.{setting}") as agent:
        for topic in "Bandit", "Sokoban":
            teach(agent, topic, "Left")
            report = agent.learn()
        assert report.steps == steps


def test_every_new_exchange_is_trained_on_and_only_a_changed_answer_is_new_again(new):
    with new(*NO_MEMORY, "online={epochs:1,tolerance:1}", "sft.env_groups=4") as agent:
        ids = teach(agent, "Bandit", "Left", 50)
        assert agent.learn().exchanges == 40
        for id in ids:
            agent.feedback(id, reward=0)
        assert set(agent.exchanges.learning) == {"learned", "held back"}
        agent.feedback(agent.exchanges.query("learning == 'learned'").index[0], correction="Up")
        report = agent.learn()
        assert (report.exchanges, report.old.exchanges, report.recent) == (1, 10, None)


def test_chats_that_end_alike_are_learned_in_a_context_that_just_fits(new):
    with new(*NO_MEMORY, "actor_rollout_ref.rollout={response_length:60,max_model_len:120}") as agent:
        for number in range(10):
            said = zip(["user", "assistant", "user"], [f"Bandit {number}", "Up", "Down"], strict=True)
            agent.feedback(agent.ask([{"role": role, "content": text} for role, text in said]).id, correction="Left")
        assert agent.learn().exchanges == 8


def test_opening_neither_clears_an_agent_nor_pretends_to_start_it_anew(new, tmp_path):
    (tmp_path / "agent").mkdir(mode=0o755)
    with new() as agent:
        teach(agent, "Bandit", "Left", 1)
    assert agent.folder.stat().st_mode & 0o077 == 0
    for word, cause in ("method=routed", "only for a new agent"), (f"resume_checkpoint={tmp_path}", "did not start"):
        with pytest.raises(clagent.InputError, match=cause):
            new(word)
    (agent.folder / "agent.json").unlink()
    with pytest.raises(clagent.InputError, match="json is missing"):
        new()


def test_free_replies_and_choices_are_learned_together(new):
    with new(*NO_MEMORY, "online.epochs=60") as agent:
        teach(agent, "Bandit", "Left Left", choices=None)
        teach(agent, "Sokoban", "Down")
        assert agent.learn().kept
        assert (agent.ask("Bandit 99").text, says(agent, "Sokoban")) == ("Left Left", "Down")


@pytest.mark.parametrize("settings", [["method=rehearsal"], ["memory=graph"], ["memory=mem0"]])
def test_what_is_forgotten_leaves_the_folder_and_later_learning(new, settings):
    with new(*settings) as agent:
        ids = teach(agent, "Zanzibar", "Left")
        assert agent.learn().kept
        held_back = list(agent.exchanges.learning[ids] == "held back")
        assert [agent.forget(id) for id in ids] == [not held for held in held_back]
        assert not list(agent.folder.glob("versions/*/method"))
        assert not any("[[" in path.read_text() for path in agent.folder.glob("versions/*/actor/state.json"))  # tokens
        teach(agent, "Sokoban", "Left")
        report = agent.learn()
        assert report.kept and report.old is None
    assert not [path for path in agent.folder.rglob("*") if path.is_file() and b"Zanzibar" in path.read_bytes()]


def test_it_answers_while_it_learns_and_drops_weights_that_saw_what_was_forgotten_meanwhile(new):
    trained, go_on, reports = threading.Event(), threading.Event(), []

    def slowly(*arguments, train_stage=online.train_stage):
        found = train_stage(*arguments)
        trained.set()
        assert go_on.wait(60)
        return found

    with new() as agent, mock.patch.object(online, "train_stage", slowly):
        ids = teach(agent, "Bandit", "Left")
        (learning := threading.Thread(target=lambda: reports.append(agent.learn()))).start()
        assert trained.wait(60)
        teach(agent, "Sokoban", "Left", 1)
        assert not agent.forget(ids[0])
        go_on.set()
        learning.join()
        assert "forgotten meanwhile" in reports[0].reason and agent.version == 0
        assert agent.learn().kept


@pytest.mark.parametrize("words", [["method=olora"], ["method=routed"], ["method=frozen", "memory=episodic"]])
def test_an_agent_starts_from_a_run_and_outlives_it(train, tmp_path, words):
    run = train(*words, "tasks=[Colours]", "steps_per_task=6")
    turns = [json.loads(line)["turns"][0] for line in (run.folder / "episodes/test_6.jsonl").read_text().splitlines()]
    with closing(clagent.strands_model(run.folder, [short := "actor_rollout_ref.rollout.response_length=6"])) as model:
        free = [str(Agent(model, callback_handler=None)(turn["observation"])).strip() for turn in turns]
    clagent.open_agent(tmp_path / "agent", [f"resume_checkpoint={run.folder}"]).close()
    shutil.rmtree(run.folder)
    with clagent.open_agent(tmp_path / "agent", [short]) as agent:
        assert [agent.ask(turn["observation"]).text.strip() for turn in turns] == free
        assert {"replay", "episodic"} < set(agent.config.memory.split("+"))
        if "memory=episodic" in words:
            assert all([agent.ask(turn["observation"], WAYS).text] == turn["actions"] for turn in turns)
    with clagent.open_agent(tmp_path / "agent", ["method=baseline"] * ("method=frozen" in words)) as agent:
        teach(agent, "Bandit", "Left")
        assert agent.learn().kept


def test_an_agent_starts_from_a_run_of_the_first_release(tmp_path, monkeypatch, minilm):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored"))
    with clagent.open_agent("agent", ["resume_checkpoint=run"]) as agent:
        teach(agent, "Bandit", "Left")
        assert agent.learn().kept


def test_bad_input_names_its_cause_and_changes_nothing(new):
    with new() as agent:
        id = agent.ask("Which way?", WAYS).id
        free = agent.ask("Which \0 way \ud800?").id
        for call, cause in (
            (lambda: agent.ask(" "), "some text"),
            (lambda: agent.ask("Which?", "Up"), "choices"),
            (lambda: agent.ask("Which?", []), "choices"),
            (lambda: agent.ask("Which?", temprature=1), "temperature"),
            (lambda: agent.ask("way " * 300_000), "1,000,000"),
            (lambda: agent.feedback("nobody", 1), "no exchange"),
            (lambda: agent.feedback(id), "needs a reward"),
            (lambda: agent.feedback(id, float("inf")), "reward"),
            (lambda: agent.feedback(id, correction="Lefd"), "Left"),
            (lambda: agent.feedback(free, correction="way " * 100), "tokens"),
            (lambda: agent.forget(7), "no exchange"),
            (agent.rollback, "nothing to roll back"),
            (new, "open elsewhere"),
        ):
            with pytest.raises(clagent.InputError, match=cause):
                call()
        with pytest.raises(clagent.RunError, match="max_model_len"):
            agent.ask("way " * 100_000)
        assert list(agent.exchanges.learning) == ["no feedback"] * 2
        agent.feedback(free, correction="Left")
    with pytest.raises(clagent.InputError, match="closed"):
        agent.ask("Which way?")
    with sqlite3.connect(path := agent.folder / "exchanges.sqlite") as db:
        assert db.execute("SELECT count(*) FROM exchanges").fetchone() == (2,)
    path.write_text("This is no database. " * 100)
    with pytest.raises(clagent.InputError, match="cannot be opened"):
        new()
    path.unlink()
    with pytest.raises(clagent.InputError, match="is missing"):
        new()
