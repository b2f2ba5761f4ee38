"""MetaMathQA and its judge, against the real math-verify."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clagent.core.errors import RunError
from clagent.envs.qa import math_judge
from clagent.envs.qa.math_judge import math_answer, same_math
from clagent.envs.registry import make_env

SAME = [
    (r"\frac{1}{2}", "0.5"),
    ("0.5", r"The answer is $\dfrac12$."),
    (r"2\sqrt{2}", r"\sqrt{8}"),
    ("x^2+2x+1", "(x+1)^2"),
    ("1/3", "0.333333"),
    ("-2,3", "3, -2"),
    (r"(1,\infty)", r"\left(1, \infty\right)"),
    ("18", r"\boxed{18 \text{ dollars}}"),
    ("18", "x = 18"),
    ("18", r"x = 9 \cdot 2 = 18"),
    ("-2,3", "x = -2, x = 3"),
    (r"\text{Evelyn}", "Evelyn"),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 4/2 \end{pmatrix}"),
    (r"\frac{3}{8}", r"The answer is **\frac{3}{8}**. I hope it is correct."),
    (r"\frac{3}{8}", r"The answer is $\frac{3}{8}$ of the cake."),
    (r"2\sqrt{5}", r"**Final answer:** \(\sqrt{20}\), as required"),
    ("x^2+1", "The answer is:\n$$\n1 + x^2\n$$\nThis follows from step 2."),
    ("x^2+y^2", "y**2 + x**2"),
    ("3.2e9", r"3.2 \times 10^{9}"),
    (r"\frac{1}{250}", "4e-3"),
    (r"1.1 \times 10^{-9}", "x = 1.1e-9"),
    ("(2e3, 1e-8)", "(2000, 0.00000001)"),
    ("2e-1", "-1 + 2e"),
    (r"\frac{1}{3000000}", "0.000000333333"),
    (r"\frac{1}{30}", "0.033333"),
    (r"\sqrt{2}", "1.41421356"),
    ("0.3", "0.30000000000000004"),
    (r"\frac{1}{2^{99}}", "2^{-99}"),
    ("120", "5!"),
    ("90", "90 km/h"),
    (r"4:30 \text{ p.m.}", "The answer is 4:30 PM."),
    ("4:00 pm", "4 p.m."),
    ("2:3", r"\frac{2}{3}"),
    ("1:2:3", "2 : 4 : 6"),
    (r"(-\infty, 0) \cup (1, 2]", r"(1,2] \cup (-\infty,0)"),
]
DIFFERENT = [
    (r"\frac{1}{2}", r"\frac{1}{3}"),
    ("(1,2)", "(2,1)"),
    ("-2,3", "-2.3"),
    *(("0.0000002", reply) for reply in ["0.0000004", "0", "x = 0.0000004", r"\frac{1}{2500000}", r"0.00004\%"]),
    ("0", "1e-9"),
    ("1.0000002", "1.0000004"),
    ("(1, 0.0000002)", "(1, 0.0000004)"),
    (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
    (r"10^{-20}\sqrt{2}", r"10^{-20}\sqrt{3}"),
    (r"\begin{pmatrix} 1 \\ 0.0000002 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 0.0000004 \end{pmatrix}"),
    ("(2e3, 1)", "(3e2, 1)"),
    *(("4:30", reply) for reply in ["2:15", r"\frac{2}{15}", "4:30 or 2:15", "not 4:30", "16:30"]),
    ("4:30 pm", "4:30 am"),
    ("1:2:3", "1:3:2"),
    ("x+2", "x+2y"),
    ("5", "5!"),
    ("18", r"\boxed{18 \text{ million}}"),
    ("18", "The answer is 18. Or maybe 17."),
    ("18", "The answer is 18, I mean 17."),
    *(("18", reply) for reply in ["17=18", "x=17=18", "17=x=18", r"17 \equiv 18", r"\frac{34}{2}=18"]),
    *(("18", reply) for reply in ["17 or 18", "17, 18", "18x", r"18\pi", "not 18", "18 million", "-18", "1/0", "10 8"]),
]


def test_equivalence_from_threads():
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda pair: same_math(*map(math_answer, pair)), SAME + DIFFERENT)
    assert [pair for pair, same in zip(SAME + DIFFERENT, verdicts, strict=True) if same != (pair in SAME)] == []


def test_gsm8k(data):
    path = data / "gsm8k" / "test.jsonl"
    env = make_env("MetaMathQA", path=path)
    assert env.size == 1319

    def reward(seed, reply):
        env.reset(seed)
        return env.step(reply)[1]

    for seed, line in enumerate(path.read_text().splitlines()):
        solution = json.loads(line)["answer"]
        gold = int(solution.rpartition("####")[2].replace(",", ""))
        assert {reward(seed, reply) for reply in (solution, f"{gold}", f"${gold:,}.00")} == {1}
        assert reward(seed, env.solve()[0]) == 1
        assert {reward(seed, reply) for reply in (f"{gold + 1}", "", "no idea", f"\\boxed{{{gold}", f"{gold}}}")} == {0}
        if seed % 100 == 0:
            assert [reward(seed, f"\\frac{{{gold * 2}}}{{{below}}}") for below in (2, 3)] == [1, 0]


@settings(max_examples=40)
@given(st.text() | st.lists(st.sampled_from([*"{}()$,=+-/ 12x\\", r"\frac", r"\boxed{", "####"])).map("".join))
def test_no_reply_raises_or_wins(reply):
    answer = math_answer(reply)
    assert answer is None or not same_math(r"\sqrt{7919}", answer)


def test_an_endless_computation_is_wrong_and_the_judge_recovers():
    assert not same_math("18", "9^{9^{9^{9}}}")
    assert same_math("81", "9^{2}")


def test_sympy_cannot_evaluate_text_as_code():
    script = (
        "import sympy; from clagent.envs.qa.math_judge import _evaluate_only_numerals; _evaluate_only_numerals()\n"
        "print(sympy.Number('2.5') * 2 == 5.0); sympy.sympify('print(123)')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "True\n" and "is not a numeral" in done.stderr


def test_a_broken_judge_is_a_run_error(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    math_judge._JUDGE.stop()
    with pytest.raises(RunError, match="did not start"):
        same_math("x", "y")
