import itertools
import json
import os
import random
import subprocess
import sys
from collections import Counter, defaultdict

import pytest
from gymnasium.envs.toy_text.frozen_lake import MAPS, FrozenLakeEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from clagent.core.errors import InputError
from clagent.core.seeds import derive_seed
from clagent.envs.grid import MOVES
from clagent.envs.registry import make_env
from clagent.envs.sokoban.levels import generate_level, parse_level, read_levels
from clagent.envs.sokoban.rules import shortest_solution

BANDITS = ["Bandit", "BanditTest", "MiniBandit"]
GRIDS = ["CoordSokoban", "SimpleSokoban", "LargerSokoban", "MiniSokoban", "CoordFrozenLake", "MiniFrozenLake"]
TAGS = BANDITS + GRIDS
STANDARD = str.maketrans("_OX√PS", " .$*@+")


def wins(env, actions):
    outcomes = [env.step(action) for action in actions]
    assert all(info["valid"] for *_, info in outcomes)
    return outcomes[-1][2] and outcomes[-1][3]["success"]


def test_sokoban_matches_gym_sokoban(data):
    traces = [json.loads(line) for line in (data / "boxoban/gym_sokoban_traces.jsonl").read_text().splitlines()]
    assert Counter(trace["solved"] for trace in traces) == {False: 40, True: 20}
    for trace in traces:
        env = make_env("CoordSokoban", level=trace["level"])
        env.reset(seed=0)
        _, rewards, dones, infos = zip(*map(env.step, trace["actions"]), strict=True)
        assert list(rewards) == pytest.approx(trace["rewards"])
        assert list(dones) == [info["success"] for info in infos] == [False] * (len(dones) - 1) + [trace["solved"]]
        assert env.render().translate(STANDARD) == trace["final"]


@pytest.mark.parametrize("slip", [0, 0.2, 2 / 3])
def test_frozen_lake_matches_gymnasium(slip):
    rows, draws = MAPS["4x4"], 400 if slip else 1
    table = FrozenLakeEnv(desc=rows, is_slippery=bool(slip), success_rate=1 - slip).P
    lake = "".join(rows).replace("S", "F")
    for state in (state for state, cell in enumerate(lake) if cell == "F"):
        cells = lake[:state] + "S" + lake[state + 1 :]
        options = {"slip_probability": slip} if slip else {"slippery": False}
        env = make_env("CoordFrozenLake", map=[cells[at : at + 4] for at in range(0, 16, 4)], **options)
        for action, move in enumerate(["Left", "Down", "Right", "Up"]):
            expected, seen = Counter(), Counter()
            for probability, *outcome in table[state][action]:
                expected[tuple(outcome)] += probability
            for seed in range(draws):
                env.reset(seed)
                _, reward, done, info = env.step(move)
                assert info["success"] == (reward == 1)
                where = next(at for at, symbol in enumerate(env.render().replace("\n", "")) if symbol in "PX√")
                seen[where, reward, done] += 1 / draws
            assert dict(seen) == pytest.approx(dict(expected), abs=0.06)


def test_slips_follow_the_episode_seed():
    env = make_env("CoordFrozenLake", size=12, ice_probability=1)

    def walk(episode):
        env.reset(seed=1)
        env.reseed(episode)
        return tuple(env.step(move)[0] for move in ["Up", "Down"] * 5)

    walks = [walk(episode) for episode in range(16)]
    assert len(set(walks)) > 8
    assert walks == [walk(episode) for episode in range(16)]


PLAY = f"""
from clagent.envs.registry import make_env
for tag in {TAGS}:
    env = make_env(tag)
    for seed in [*range(10), 2**63 - 1, None]:
        print(ascii([env.reset(seed), env.solve(), env.heuristic(), env.step(env.actions()[0]), env.split(seed or 0)]))
"""


def test_a_seed_fixes_the_problem_in_any_process():
    first, second = (
        subprocess.check_output([sys.executable, "-c", PLAY], env=os.environ | {"PYTHONHASHSEED": salt}, timeout=120)
        for salt in ("1", "2")
    )
    assert first == second
    assert len(first.splitlines()) == 12 * len(TAGS)


@pytest.mark.parametrize(
    ("tag", "options", "count"),
    [
        *((tag, {}, 60 if tag == "LargerSokoban" else 300) for tag in TAGS),
        ("CoordSokoban", {"size": 5, "max_actions": 5}, 50),
        ("CoordSokoban", {"size": 8, "boxes": 4, "max_actions": 20}, 5),
        ("CoordFrozenLake", {"size": 8, "ice_probability": 0.6, "max_actions": 4}, 50),
    ],
)
def test_generated_problems_are_solvable_within_the_budget(tag, options, count):
    env = make_env(tag, **options, **({"slippery": False} if tag == "CoordFrozenLake" else {}))
    for seed in range(count):
        env.reset(seed)
        solution = env.solve()
        assert 0 < len(solution) <= (3 if tag.startswith("Mini") else env.max_actions)
        assert wins(env, solution)
        assert env.solve() == []


def test_the_sokoban_solver_agrees_with_plain_search():
    def fewest_moves(level):
        frontier, seen = {level}, {level}
        for moves in itertools.count():
            if not frontier or any(state.boxes == state.targets for state in frontier):
                return moves if frontier else None
            frontier = {state.after(move) for state in frontier for move in MOVES} - seen
            seen |= frontier

    rng, lengths = random.Random(0), set()
    for seed in range(40):
        level = generate_level(seed, 6, 2, 20)
        for move in rng.choices(list(MOVES), k=6):  # which ruins some
            level = level.after(move)
        solution = shortest_solution(level, max_nodes=10_000)
        lengths.add(length := None if solution is None else len(solution))
        assert length == fewest_moves(level)
    assert None in lengths and len(lengths) > 5


@pytest.mark.parametrize("tag", TAGS)
def test_splits_share_no_first_observation(tag):
    env, seen = make_env(tag), defaultdict(set)
    for seed in range(60 if tag == "LargerSokoban" else 1000):
        seen[env.split(seed)].add(env.reset(seed)[0])
    assert sum(map(len, seen.values())) == len(set.union(*seen.values()))
    assert min(len(seen[split]) for split in ("train", "val", "test")) >= (5 if tag == "LargerSokoban" else 48)


@pytest.mark.parametrize("tag", BANDITS)
def test_neither_order_nor_split_gives_a_bandit_away(tag):
    env, splits, first = make_env(tag), defaultdict(set), 0
    for seed in range(3000):
        env.reset(seed)
        first += env.actions()[0] == env.solve()[0]
        splits[frozenset(env.actions())].add(env.split(seed))
    assert first / 3000 == pytest.approx(0.5, abs=0.03)
    assert {len(found) for found in splits.values()} == {1}
    assert min(Counter(found.pop() for found in splits.values()).values()) >= 40


@pytest.mark.parametrize(
    ("tag", "digest"),
    [
        ("MiniBandit", 1496823003412643560),
        ("MiniSokoban", 6609228729562364179),
        ("MiniFrozenLake", 4832977280627524674),
    ],
)
def test_the_mini_games_stay_as_the_presets_were_tuned_on(tag, digest):
    env = make_env(tag)
    assert derive_seed(env.instruction, *(env.reset(seed)[0] for seed in range(200))) == digest


def test_the_rules_of_thumb_ignore_what_is_in_the_way():
    assert make_env("CoordFrozenLake", map=["SHG", "FFF"]).heuristic() == "Right"
    assert make_env("CoordSokoban", level="7#|#.@$--#|7#").heuristic() == "Right"
    env = make_env("CoordFrozenLake", map=["SF", "HG"])
    assert {env.heuristic() for _ in range(30)} == {"Down", "Right"}


@pytest.mark.parametrize("tag", TAGS)
@settings(max_examples=30)
@given(seed=st.integers(0, 2**63 - 1), source=st.data())
def test_any_text_is_an_action_or_changes_nothing(tag, seed, source):
    env = make_env(tag)
    before, over = env.reset(seed)[0], False
    names = [name.lower() for name in env.actions()]
    spelled = st.builds("{}{}\n".format, st.sampled_from(["", " \t"]), st.sampled_from(names).map(str.upper))
    for text in source.draw(st.lists(st.text() | spelled | spelled.map(lambda name: name * 2), max_size=8)):
        after, reward, done, info = env.step(text)
        assert (type(reward), type(done), type(info["success"])) == (float, bool, bool)
        assert info["valid"] is (text.strip().lower() in names and not over)
        if not info["valid"]:
            assert (after, reward, done) == (before, 0, over)
        assert env._repr_html_().startswith("<div")
        before, over = after, done


@pytest.mark.parametrize("name", ["medium_valid_000.txt", "unfiltered_test_000.txt"])
def test_boxoban_is_read_and_solved(data, name):
    path = data / "boxoban" / name
    boards = [block.partition("\n")[2].strip() for block in path.read_text().split(";")[1:]]
    assert [level.draw() for level in read_levels(path)] == boards
    env = make_env("CoordSokoban", path=path)
    assert env.size == 1000
    assert env.reset(1002) == env.reset(2)
    assert wins(env, env.solve())
    assert make_env("CoordSokoban", path=path, max_nodes=10).solve() is None


COLLECTION = """\
::::::::::::::::
Set: Café, no. 1
----------------

Level 1
'The bend'
  ####
###  #
#@$ .#\t
######
Author: A. Nonymous #2
Solution
RR
#2
--5#
3#-._#
#+$$*.#   ; crowded
#--$--#
7#
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n"), ("cp1252", "\r")])
def test_a_collection_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "set.sok"
    path.write_text(COLLECTION, encoding=encoding, newline=newline)
    assert [level.draw().split("\n") for level in read_levels(path)] == [
        ["######", "###  #", "#@$ .#", "######"],
        ["#######", "### . #", "#+$$*.#", "#  $  #", "#######"],
    ]


def test_a_broken_level_is_named_by_file_and_line(tmp_path):
    path = tmp_path / "set.sok"
    path.write_text(COLLECTION.replace("#@$ .#", "#@$?.#"), encoding="utf-8")
    with pytest.raises(InputError, match=r"set\.sok, line 9: '\?'"):
        make_env("CoordSokoban", path=path)


@settings(max_examples=300)
@given(at=st.integers(0, 27), cut=st.integers(0, 2), text=st.text("#@$.*+ -_|()29;x\t\n\r٣", max_size=6))
def test_a_damaged_level_is_refused_or_playable(at, cut, text):
    board = "######\n#    #\n#@$ .#\n######"
    try:
        level = parse_level(board[:at] + text + board[at + cut :])
    except InputError as error:
        assert "The setting `level`" in str(error)
    else:
        assert len(level.boxes) == len(level.targets) > 0
        assert parse_level(level.draw()) == level
