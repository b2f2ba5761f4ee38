"""That the benchmark gives both sides the same work. Its figures come from running it, not from here."""

import json

import pytest

pytestmark = pytest.mark.scale


def test_both_sides_do_the_same_work(cli, tiny, data):
    words = f"model_path={tiny}", "lora.rank=2", "es_manager.train={env_groups:2,group_size:4}"
    done = cli("bench", "bandit", "gsm8k", "long", "sokoban", *words, "--json", "--repeats", "1")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    for name, tolerance in {"bandit": 0, "gsm8k": 0.2, "sokoban": 0}.items():
        ours, peer = found["details"][name].values()
        assert found[name] == peer["seconds"] / ours["seconds"]
        assert ours["episodes"] == peer["episodes"] == 8
        assert ours["reply_tokens"] == pytest.approx(peer["reply_tokens"], rel=tolerance)
        assert ours["distinct_tokens"] <= ours["update_tokens"] and ours["distinct_tokens"] < ours["unshared_tokens"]
    assert all(side["episodes"] == 8 and side["reply_tokens"] > 8 * 64 for side in found["details"]["long"].values())
    assert found["matmul_share"] > 0


@pytest.mark.parametrize(("word", "cause"), [("bandits", "Did you mean 'bandit'"), ("sampler=vllm", "cannot give")])
def test_bad_input(cli, word, cause):
    done = cli("bench", word)
    assert done.returncode == 2 and cause in done.stderr
