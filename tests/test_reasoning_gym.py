from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clagent import check_env, make_env

pytestmark = pytest.mark.reasoning_gym


def test_contract():
    check_env("ReasoningGym", name="leg_counting")


def answer(env, text, seed=0):
    env.reset(seed)
    _, reward, _, info = env.step(text)
    return reward, info["success"]


def test_reasoning_gym_equals_the_library_from_many_threads():
    import reasoning_gym

    dataset = reasoning_gym.create_dataset("chain_sum", seed=1, size=16, max_terms=3)

    def play(seed):
        env, entry = make_env("ReasoningGym", name="chain_sum", settings={"max_terms": 3}), dataset[seed]
        assert env.reset(seed)[0] == entry["question"]
        return [answer(env, text, seed) for text in (entry["answer"], entry["answer"] + ".0", "0.5")]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(play, range(16))) == [[(1, True), (1, True), (0, False)]] * 16


EVALUATING = ["binary_matrix", "n_queens", "spiral_matrix", "string_insertion"]
PARSING = ["countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"]


@pytest.mark.parametrize("name", EVALUATING + PARSING)
def test_an_answer_is_never_run(name, tmp_path):
    env = make_env("ReasoningGym", name=name)
    assert answer(env, f"open({str(tmp_path / 'ran')!r}, 'w')") == (0, False)
    assert not list(tmp_path.iterdir())
    if name in PARSING:
        assert answer(env, f"({env.solve()[0]})") == (1, True)


def test_partial_credit_is_the_scorers():
    env = make_env("ReasoningGym", name="string_insertion", partial_credit=True)
    assert answer(env, str(list(env.solve()[0]))) == (0.1, False)


def test_halting_needs_the_right_answer():
    env = make_env("ReasoningGym", name="game_of_life_halting")
    assert sorted(answer(env, text) for text in ("true", "false")) == [(0, False), (1, True)]


def test_puzzle24_needs_the_puzzles_own_numbers():
    env = make_env("ReasoningGym", name="puzzle24")
    for seed in range(20):
        env.reset(seed)
        expected = sorted(filter(str.isdigit, env.solve()[0])) == list("1146")
        assert answer(env, "4*6*1*1", seed) == (expected, expected)
        assert answer(env, f"({env.solve()[0]})", seed) == (1, True)


def test_an_endless_answer_is_invalid_and_the_next_is_scored():
    env = make_env("ReasoningGym", name="countdown", timeout=1)
    assert env.step("9**9**9")[1:] == (0, False, {"success": False, "valid": False})
    assert answer(env, f"({env.solve()[0]})") == (1, True)


@given(st.text(max_size=30) | st.text("x12+-*/(). ", max_size=5))
def test_no_text_raises(text):
    for name in ("prime_factorization", "polynomial_multiplication"):
        assert answer(make_env("ReasoningGym", name=name), text) == (0, False)
