import csv
import itertools
import json
import operator
import random
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clagent.core.errors import ClagentWarning, InputError
from clagent.envs.check.main import check_env
from clagent.envs.countdown import arithmetic
from clagent.envs.registry import make_env

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def outcome(env, seed, actions=None):
    env.reset(seed)
    actions = env.solve() if actions is None else actions
    assert len(actions) <= env.max_actions
    results = [env.step(action) for action in actions]
    return pytest.approx(sum(result[1] for result in results)), results[-1][3]["success"]


@pytest.mark.parametrize(("name", "size"), [("countdown_cd3_test.jsonl", 256), ("game24.csv", 1362)])
def test_countdown_files(data, name, size):
    env = make_env("Countdown", path=data / "countdown" / name)
    assert env.size == size
    for seed in range(size):
        assert outcome(env, seed) == (1, True)
        right = env.solve()[0]
        for wrong in [f"-({right})", f"{right} + 0", f"({right}", str(env.target), ""]:
            assert outcome(env, seed, [wrong]) == (0, False)


def test_countdown_reads_what_the_files_say(data):
    path = data / "countdown/countdown_cd3_test.jsonl"
    env = make_env("Countdown", path=path)
    for seed, row in enumerate(map(json.loads, path.read_text().splitlines())):
        assert env.reset(seed)[0] == f"Target: {row['output']}\nNumbers: {row['input'].replace(',', ', ')}"
    assert (
        make_env("Countdown", path=data / "countdown/game24.csv", limit=1).render() == "Target: 24\nNumbers: 1, 1, 4, 6"
    )


def values(numbers):
    """Every value, by joining any two numbers at a time."""
    if len(numbers) == 1:
        return set(numbers)
    found = set()
    for i, j in itertools.permutations(range(len(numbers)), 2):
        rest = [number for k, number in enumerate(numbers) if k not in (i, j)]
        for symbol, operation in OPERATIONS.items():
            if symbol != "/" or numbers[j]:
                found |= values([*rest, operation(numbers[i], numbers[j])])
    return found


@pytest.mark.parametrize("numbers", [(0, 0, 3, 7), (1, 1, 1, 1), (3, 3, 8, 8), (1, 5, 5, 5), (2, 9, 13, 40), (0, 4)])
def test_countdown_solver_agrees_with_brute_force(numbers):
    reachable = values([Fraction(number) for number in numbers])
    for target in range(60):
        solution = arithmetic.solution(numbers, target)
        assert (solution is not None) == (target in reachable)
        assert solution is None or arithmetic.evaluate(solution) == (sorted(numbers), target, None)


def join(parts):
    (left, a), symbol, (right, b) = parts
    value = None if a is None or b is None or (symbol == "/" and b == 0) else OPERATIONS[symbol](a, b)
    return f"({left}{symbol}{right})", value


@given(
    st.recursive(
        st.integers(0, 99).map(lambda n: (str(n), Fraction(n))),
        lambda inner: st.tuples(inner, st.sampled_from("+-*/"), inner).map(join),
        max_leaves=12,
    )
)
def test_expressions_have_their_exact_value(case):
    assert arithmetic.evaluate(case[0])[1] == case[1]


@given(st.text() | st.text("0123456789+-*/()= ×÷$", max_size=12) | st.text("01459, rc=()", max_size=8))
def test_no_text_raises_and_invalid_text_changes_nothing(text):
    for tag in ["Countdown", "Sudoku4x4"]:
        env = make_env(tag)
        first = env.reset(0)[0]
        observation, reward, done, info = env.step(text)
        if not info["valid"]:
            assert (reward, done, info["success"], observation.endswith(first)) == (0, False, False, True)


@pytest.mark.parametrize("settings", [{}, {"min_count": 2, "max_count": 6}, {"max_number": 2, "max_target": 2}])
def test_generated_countdown_is_solvable(settings):
    env = make_env("Countdown", **settings)
    assert all(outcome(env, seed) == (1, True) for seed in range(25))


def test_countdown_parquet_layout(tmp_path):
    import pandas as pd

    pd.DataFrame({"target": [98, 9], "nums": [[44, 19, 35], [1, 1, 1]]}).to_parquet(tmp_path / "train.parquet")
    with pytest.warns(ClagentWarning, match="1 of 2"):
        env = make_env("Countdown", path=tmp_path / "train.parquet")
    assert (env.size, outcome(env, 5, ["44 + 19 + 35"])) == (1, (1, True))


@pytest.mark.parametrize(
    ("tag", "name", "text", "cause"),
    [
        ("Countdown", "a.csv", "nums,target\n1 2,3\n1 two,3", "row 3: 'two' is not a whole number"),
        ("Countdown", "a.csv", "nums,target\n1 2,", "row 2: '' is not a whole number"),
        ("Countdown", "a.csv", "nums,aim\n1 2 3 4,10", "no column called target"),
        ("Countdown", "a.csv", "nums,target\n1,1", "2 to 6 numbers"),
        ("Sudoku", "a.csv", "Puzzle\n140432014020000", "row 2: .* leading zeros"),
        ("Sudoku", "a.txt", "# note\n\n123", "line 3: "),
        ("Sudoku", "a.txt", "0" * 16 + "\n" + "0" * 81, "mixes"),
        ("Sudoku", "a.txt", "", "no puzzle"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, tag, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        make_env(tag, path=tmp_path / name)


def test_a_changed_file_is_read_again(tmp_path):
    for count in (1, 2):
        (tmp_path / "a.txt").write_text("1200001221000021\n" * count)
        assert make_env("Sudoku", path=tmp_path / "a.txt").size == count


def moves(puzzle, solution):
    side = int(len(puzzle) ** 0.5)
    return [f"{i // side + 1},{i % side + 1},{solution[i]}" for i, digit in enumerate(puzzle) if digit in "0."]


def test_small_sudokus(data):
    path = data / "sudoku/4x4_test_sudoku.csv"
    env, others = make_env("Sudoku", path=path), 0
    assert env.size == 500
    for seed, row in enumerate(csv.DictReader(path.read_text().splitlines())):
        gold = moves(row["Puzzle"], row["Solution"])
        assert outcome(env, seed, gold) == outcome(env, seed) == (2, True)
        env.reset(seed)
        others += env.solve() != gold
        wrong = [*gold[:-1], gold[-1][:-1] + str(int(gold[-1][-1]) % 4 + 1)]
        assert not outcome(env, seed, wrong)[1]
        assert outcome(env, seed, [row["Solution"]]) == (0, False)
    assert 0 < others <= 124  # another solution wins too


def test_large_sudokus_with_no_solution_are_left_out(data):
    path = data / "sudoku/9x9_tdoku.txt"
    with pytest.warns(ClagentWarning, match="10 of 43 .* line 19"):
        env = make_env("Sudoku", path=path)
    rows = [row for line in path.read_text().split() if (row := line.split(":"))[1] != "0"]
    assert env.size == len(rows) == 33
    for seed, (puzzle, count, *solution) in enumerate(rows):
        assert outcome(env, seed) == (2, True)
        env.reset(seed)
        assert count != "1" or env.solve() == moves(puzzle, solution[0])


def count_solutions(grid, side):
    """Plain backtracking, which shares nothing with the solver under test."""
    if "0" not in grid:
        return 1
    box, cell = int(side**0.5), grid.index("0")
    row, column = divmod(cell, side)
    corner = row // box * box * side + column // box * box
    seen = grid[row * side :][:side] + grid[column::side] + "".join(grid[corner + r * side :][:box] for r in range(box))
    return sum(count_solutions(grid[:cell] + d + grid[cell + 1 :], side) for d in "123456789"[:side] if d not in seen)


@pytest.mark.parametrize(("side", "blanks"), [(4, 8), (4, 12), (9, 32), (9, 48)])
def test_generated_sudokus_have_one_solution(side, blanks):
    env = make_env("Sudoku", side=side, blanks=blanks, spare_actions=0)
    for seed in range(12):
        assert outcome(env, seed) == (2, True)
        assert (env.puzzle.count("0"), count_solutions(env.puzzle, side)) == (blanks, 1)


def test_sudoku_pays_nothing_for_a_cycle_and_can_recover():
    env, rng, cycles = make_env("Sudoku4x4"), random.Random(0), 0
    for seed in range(20):
        total, earned = 0, {env.reset(seed)[0]: 0}
        assert len(env.actions()) == 8 * 4  # every digit for every blank
        for _ in range(25):
            total += env.step(rng.choice(env.actions()))[1]
            cycles += env.render() in earned
            assert earned.setdefault(env.render(), total) == total
        assert [env.step(move) for move in [*env.solve(), ""]][-1][3]["success"]
    assert cycles > 100


@pytest.mark.parametrize("tag", ["Countdown", "Sudoku4x4"])
def test_contract(tag):
    check_env(tag)
