import subprocess
import sys

import pytest

from clagent.config.plugins import load_plugins
from clagent.core.errors import InputError
from clagent.envs.check.main import check_env
from clagent.envs.registry import ENVS, make_env


@pytest.mark.parametrize("name", ["Blackjack-v1", "CartPole-v1", "FrozenLake-v1", "CliffWalking-v1", "MountainCar-v0"])
def test_gymnasium_episodes_equal_the_librarys(name):
    import gymnasium

    ours, theirs = make_env("Gymnasium", id=name, max_actions=30), gymnasium.make(name, max_episode_steps=30)
    for seed in range(5):
        ours.reset(seed)
        theirs.reset(seed=seed)
        theirs.action_space.seed(seed)
        done = False
        while not done:
            action = theirs.action_space.sample()
            _, reward, terminated, truncated, _ = theirs.step(action)
            done = terminated or truncated
            assert ours.step(ours.actions()[action])[1:3] == (reward, done)


def ending(actions, **settings):
    env = make_env("Gymnasium", **settings)
    env.reset(0)
    _, _, done, info = [env.step(action) for action in actions][-1]
    assert done
    return info["success"]


def test_gymnasium_success_rules():
    lake = {"id": "FrozenLake-v1", "kwargs": {"desc": ["SG", "HF"], "is_slippery": False}, "max_actions": 1}
    rules = [None, "terminated", "survived", 0.5]
    assert [ending(["Right"], **lake, success=rule) for rule in rules] == [True, True, False, True]
    assert [ending(["Down"], **lake, success=rule) for rule in rules] == [False, True, False, False]
    assert [ending(["Up"], **lake, success=rule) for rule in rules] == [False, False, True, False]
    assert ending(["Up", *["Right"] * 11, "Down"], id="CliffWalking-v1")
    assert ending(["Left", "Right"], id="CartPole-v1", max_actions=2)


def test_gymnasium_reseed_changes_the_luck_and_not_the_start():
    env = make_env("Gymnasium", id="Blackjack-v1")

    def card(luck):
        first = env.reset(1)[0]
        env.reseed(luck)
        return first, env.step("Hit")[0]

    firsts, seconds = zip(*map(card, range(20)), strict=True)
    assert (len(set(firsts)), card(3)) == (1, card(3)) and len(set(seconds)) > 3


def test_gymnasium_own_environment():
    import gymnasium

    class Lift(gymnasium.Env):
        action_space = gymnasium.spaces.Discrete(3, start=-1)
        observation_space = gymnasium.spaces.Dict({"floor": gymnasium.spaces.Discrete(3, start=-1)})

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return {"floor": 0}, {}

        def step(self, action):
            return {"floor": action}, -1, True, False, {"is_success": action == -1}

    gymnasium.register("tests/Lift-v0", Lift)
    env = make_env("Gymnasium", id="tests/Lift-v0", split_by="seed")
    assert (env.reset(0)[0], env.actions()) == ("Observation: {floor: 0}", ["-1", "0", "1"])
    assert {env.split(seed) for seed in range(50)} == {"train", "val", "test"}
    named = {"id": "tests/Lift-v0", "action_names": ["down", "stay", "up"]}
    assert (ending(["down"], **named), ending(["up"], **named)) == (True, False)


def test_contract():
    check_env("Gymnasium", id="Blackjack-v1")


def test_check_env_follows_a_plugin_into_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(ENVS, "_entries", {tag: ENVS[tag] for tag in ENVS.names()})
    (tmp_path / "mine.py").write_text(
        "from clagent.envs.base import Env\n"
        "from clagent.envs.registry import register_env\n"
        "@register_env('Hashed')\n"
        "class Hashed(Env):\n"
        "    def reset(self, seed=None): return str(hash(str(seed))), {}\n"
        "    def step(self, action): return '', 0.0, True, {'success': False}\n"
    )
    (once := tmp_path / "once.py").write_text("open(__file__ + '.seen', 'x').close()")  # it fails a second time
    load_plugins([str(once), str(tmp_path / "mine.py")])
    with pytest.raises(InputError, match="in another process"):
        check_env("Hashed")


@pytest.mark.parametrize(("typed", "last"), [("nonsense\n1+2\n", "Won. Total reward: 1"), ("", "Stopped.")])
def test_play_reads_standard_input(typed, last):
    code = (
        "from clagent.cli.play import play; from clagent.envs.registry import make_env;"
        "play(make_env('Countdown', numbers=[1, 2], target=3), 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], input=typed, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == last
