"""No reply of a model raises, anywhere between the sampler and the episode file."""

import json
import math
from itertools import cycle

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from clagent.config.training import AgentProxy, Config, CustomEnv
from clagent.core.records import Sample
from clagent.envs.task import Task
from clagent.policy.chat import Chat
from clagent.policy.testing import tiny_tokenizer
from clagent.rl.player import ModelPlayer
from clagent.rl.rollout import rollout
from clagent.runs.episodes import save_episodes
from clagent.runs.folder import RunFolder

CHAT = Chat(tiny_tokenizer())
PIECES = ["<think>", "</think>", "<answer>", "</answer>", "||", "Up", "Left", " ", "\n", "\0", "<|end|>", "{{", "-1"]
_text = st.lists(st.sampled_from(PIECES) | st.text(max_size=6), max_size=8).map("".join)
_tagged = _text.map(lambda text: f"</think><answer>{text}</answer>")
_tokens = st.lists(st.integers(0, 400), min_size=1, max_size=12)  # broken UTF-8, and ids that the tokenizer lacks
replies = st.lists((_text | _tagged).map(CHAT.tokenizer.encode) | _tokens, min_size=1, max_size=4)


class Scripted:
    def __init__(self, script):
        self.script = cycle(map(tuple, script))

    def sample(self, requests):
        pairs = zip(requests, self.script, strict=False)
        return [Sample(r.prompt, tokens, (0.0,) * len(tokens), (None,) * len(tokens)) for r, tokens in pairs]


@pytest.fixture(scope="module", params=["MiniBandit", "MiniSokoban", "CoordFrozenLake"])
def task(request):
    return Task(request.param, CustomEnv(max_actions_per_turn=3))


def play(task, script, think=True):
    config = Config(agent_proxy=AgentProxy(enable_think=think))
    return rollout(ModelPlayer(Scripted(script), CHAT, config, True, 1.0), task, [0], 2, seed=0, format_penalty=-0.1)


@settings(max_examples=25)
@given(script=replies, think=st.booleans())
@example(script=[CHAT.encode("</think><answer>" + "Up || " * 300 + "</answer>")], think=True)
def test_no_reply_raises(task, tmp_path_factory, script, think):
    episodes, run = play(task, script, think), RunFolder(tmp_path_factory.getbasetemp() / "odd")
    for episode in episodes:
        assert episode.turns and math.isfinite(episode.reward)
        assert all(len(turn.actions) <= 3 and (turn.actions or turn.reward == -0.1) for turn in episode.turns)
    (run.folder / "episodes").mkdir(parents=True, exist_ok=True)
    save_episodes(run, "test", 0, episodes, CHAT.decode)
    lines = (run.folder / "episodes" / "test_0.jsonl").read_text().splitlines()
    assert [json.loads(line)["turns"][0]["reply"] for line in lines] == [e.turns[0].reply for e in episodes]


def test_a_well_formed_reply_is_played(task):
    env = task.make()
    env.reset(seed=0)
    action = env.actions()[0]
    assert play(task, [CHAT.encode(f"so</think><answer>{action}</answer>")])[0].turns[0].actions == (action,)
