import copy
import json
import random
import warnings
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clagent.core.errors import ClagentWarning, InputError
from clagent.envs.registry import make_env
from clagent.envs.webshop.catalogue import read_catalogue
from clagent.envs.webshop.reward import option_matches, purchase_reward


@pytest.fixture(scope="module")
def files(data):
    folder = data / "webshop"
    return {"path": folder / "products_100.jsonl", "attributes_path": folder / "items_ins_v2_1000.json"}


@pytest.fixture(scope="module")
def real(files):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ClagentWarning)
        return make_env("WebShop", **files)


def play(env, actions):
    for action in actions:
        _, reward, done, info = env.step(action)
        assert info["valid"], action
    return reward, done, info["success"]


def assert_solved_by_listed_actions(env):
    for seed in range(env.size):
        env.reset(seed)
        plan = env.solve()
        assert len(plan) <= env.max_actions == 9
        for action in plan:
            assert action in env.actions()
            observation, reward, done, info = env.step(action)
            assert env.goal.text in observation and len(observation) < 1500
        assert (reward, done, info["success"]) == (1, True, True)


def test_every_generated_goal_is_won():
    assert_solved_by_listed_actions(make_env("WebShop"))


def test_every_real_goal_is_won(real):
    assert real.reset(0)[1] == {"goals": 481, "goals_left_out": 21}
    assert len({goal.request for goal in real.shop.goals}) == 45
    assert_solved_by_listed_actions(real)


def test_goals_are_left_out_only_if_nothing_satisfies_them(real, files):
    for goal in real.shop.left_out:
        for product in real.shop.products:
            every_value = [value for values in product.options.values() for value in values]
            assert purchase_reward(goal, product, every_value) < 1
    unmatched = {pair[1] for goal in real.shop.left_out for pair in goal.options if not option_matches(pair[1], pair)}
    assert unmatched == {"dash", "dash kit", "antique graywash", "green2", "sunflowers"}
    with pytest.warns(ClagentWarning, match="21 of 501 goals"):
        make_env("WebShop", goals="synthetic", **files)


def test_real_rewards_by_hand(real):
    wanted = ("color", "orbit green"), ("size", "xx-small")
    seed = next(seed for seed, goal in enumerate(real.shop.goals) if goal.options == wanted)
    for clicks, parts in [([], 3), (["victory crimson", "xx-small"], 4), (["orbit green", "xx-small"], 5)]:
        real.reset(seed)  # two attributes, two options and the price
        actions = ["search[B08KYBVQ46]", *(f"click[{label}]" for label in ["B08KYBVQ46", *clicks, "Buy Now"])]
        assert play(real, actions) == (parts / 5, True, parts == 5)
    real.reset(seed)  # cheese is cheap enough, and shares no word with trousers
    assert play(real, ["search[b01n37fsyx]", "click[b01n37fsyx]", "click[buy now]"]) == (0, True, False)


def test_a_generated_goal_is_met_exactly_when_its_words_are():
    shop, wins = make_env("WebShop").shop, Counter()
    rng = random.Random(0)
    for goal in shop.goals[:100]:
        for product in shop.products:
            chosen = {name: rng.choice(values) for name, values in product.options.items()}
            right = set(goal.attributes) <= set(product.attributes) and set(goal.options) <= set(chosen.items())
            right = right and product.query == goal.product.query and product.price <= goal.price_limit
            assert (purchase_reward(goal, product, chosen.values()) == 1) == right
            wins[right] += 1
    assert 20 < wins[True] < wins[False]


def test_a_request_stays_in_one_split(real):
    for env in real, make_env("WebShop"):
        pairs = {(goal.request, env.split(seed)) for seed, goal in enumerate(env.shop.goals)}
        assert len(pairs) == len(dict(pairs))
        assert set(dict(pairs).values()) == {"train", "val", "test"}
        assert len({env.reset(seed)[0] for seed in range(env.size)}) == env.size


def can_win(env, left):
    """Exhaustive search over every click, and a search for each product."""
    for action in [*env.actions(), *(f"search[{p.id}]" for p in env.shop.products if left > 2)] if left else []:
        branch = copy.copy(env)
        _, _, done, info = branch.step(action)
        if info["success"] or (not done and can_win(branch, left - 1)):
            return True
    return False


def test_the_solver_wins_exactly_when_a_win_is_possible():
    env, rng, outcomes = make_env("WebShop", num_products=14, results_per_page=2), random.Random(0), Counter()
    for seed in range(150):
        env.reset(seed)
        left = rng.randint(1, 4)
        for _ in range(env.max_actions - left):
            actions = [action for action in env.actions() if action != "click[buy now]"]
            env.step(rng.choice(actions[:-1] or actions))
        plan = env.solve()
        assert (plan is not None) == can_win(env, left)
        assert plan is None or (len(plan) <= left and play(env, plan) == (1, True, True))
        outcomes[plan is None] += 1
    assert min(outcomes[True], outcomes[False]) > 20


@pytest.mark.parametrize(
    "action",
    [
        *("", "buy now", "click[]", "search[ ]", "click[buy now", "click[buy now] please", "click[next >]", "buy[now]"),
        *("click[buy now] || click[buy now]", "click[p99999]", f"search[{'a' * 1000}]"),
    ],
)
def test_a_malformed_action_neither_buys_nor_changes_the_page(action):
    env = make_env("WebShop")
    env.reset(0)
    play(env, env.solve()[:-1])
    page = env.render()
    observation, *rest = env.step(action)
    assert rest == [0, False, {"success": False, "valid": False}] and observation.endswith(page)
    assert play(env, ["click[buy now]"]) == (1, True, True)
    assert env.step("click[buy now]")[1:] == (0, True, {"success": False, "valid": False})
    assert (env.actions(), env.solve(), env.heuristic()) == ([], None, None)


words = st.text(st.characters(exclude_categories=[])) | st.sampled_from(["kettle", "p1", "< prev", "red", "\ud800"])
texts = words | st.builds("{}[{}]".format, st.sampled_from(["search", "click", "Search "]), words)


@given(st.integers(0, 2**63 - 1), st.lists(texts | st.integers(0, 20), max_size=12))
def test_any_text_is_a_step(seed, moves):
    env = make_env("WebShop")
    env.reset(seed)
    for move in moves:
        before, listed = env.render(), env.actions()
        action = listed[move % len(listed)] if isinstance(move, int) and listed else str(move)
        observation, reward, done, info = env.step(action)
        assert env.goal.text.encode() in observation.encode()
        assert 0 <= reward <= done and info["success"] is (reward == 1)
        assert info["valid"] or (action not in listed and env.render() == before and reward == 0)
        assert all(action.removeprefix("click") in observation for action in env.actions())


def test_the_collected_layout_reads_like_the_documents(files, tmp_path):
    records = [json.loads(line)["product"] for line in files["path"].read_text().splitlines()]
    people = {record["asin"]: record["instructions"] for record in records if "instructions" in record}
    kept = "asin name full_description small_description product_category query customization_options"
    collected = [{key: record[key] for key in kept.split()} | {"pricing": record["Price"]} for record in records]
    (tmp_path / "items.json").write_text(json.dumps(collected))
    (tmp_path / "human.json").write_text(json.dumps(people), encoding="utf-16")
    products = read_catalogue(tmp_path / "items.json", files["attributes_path"], tmp_path / "human.json")
    assert repr(products) == repr(read_catalogue(**files))
    for product, record in zip(products, records, strict=True):  # WebShop's own cleaning of the same records
        assert product.options == {
            k: tuple(" ".join(v.split()) for v in dict.fromkeys(vs)) for k, vs in record["options"].items() if vs
        }
        assert record["pricing"][0] <= product.price <= record["pricing"][-1]


def test_a_changed_file_is_read_again(tmp_path):
    path = tmp_path / "items.json"
    wish = {"instruction": "a steel pan", "instruction_attributes": ["steel"], "instruction_options": []}
    path.write_text(json.dumps([{"asin": "A", "name": "Steel pan", "instructions": [wish]}]))
    assert make_env("WebShop", path=path).size == 1
    path.write_text(json.dumps([{"asin": "A", "name": "Pan", "instructions": [wish]}]))
    with pytest.raises(InputError, match="no product satisfies any of its 1"):
        make_env("WebShop", path=path)
    path.write_text(json.dumps([{"asin": "A", "name": "Pan"}]))
    with pytest.raises(InputError, match="no instruction names one of its products"):
        make_env("WebShop", path=path)
    with pytest.raises(InputError, match="the limit is 10"):
        make_env("WebShop", path=path, max_bytes=10)
