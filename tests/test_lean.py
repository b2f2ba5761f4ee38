"""The Lean environment against real Lean. Guards are tried only on files in the test's own folder."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clagent.core.errors import ClagentWarning, InputError, RunError
from clagent.envs.lean import checker as checker_module
from clagent.envs.lean.checker import Checker, Theorem, find_lean
from clagent.envs.lean.guard import landlock_version
from clagent.envs.registry import make_env

pytestmark = pytest.mark.lean


def leans(parent=None):
    return [child for child in psutil.Process(parent).children(recursive=True) if child.name() == "lean"]


def stating(tmp_path, source, **options):
    path = tmp_path / "Statement.lean"
    path.write_text(source, encoding="utf-8")
    return make_env("Lean", path=str(path), **options)


def wins(env, tactics):
    *before, last = [env.step(tactic) for tactic in tactics]
    return all(step[1:3] == (0, False) and step[3]["accepted"] for step in before) and last[1:3] == (1, True)


def test_every_built_in_proof_wins():
    env = make_env("Lean")
    assert env.size == 60
    assert [seed for seed in range(env.size) if not (env.reset(seed) and wins(env, env.solve()))] == []


def test_goals_follow_the_tactics_and_only_the_end_is_rewarded():
    env = make_env("Lean")
    assert env.reset(0)[0].endswith("1 goal:\np q : Prop\nh : p ∧ q\n⊢ q ∧ p")
    for idle in ["skip", "have t : True := trivial", "clear t", "try omega", "constructor"]:
        assert env.step(idle)[1:] == (0, False, {"success": False, "valid": True, "accepted": True})
    state = env.render()
    assert "2 goals:\ncase left" in state
    for wrong in ["exact h.1", "exact absent", "· skip", "done", "exact (problem p q h).1", "exact _", "exact by skip"]:
        observation, *rest = env.step(wrong)
        assert rest == [0, False, {"success": False, "valid": True, "accepted": False}], wrong
        assert observation.endswith(state)
    assert wins(env, env.solve())
    assert env.step("skip")[1:3] == (0, True)


@pytest.mark.parametrize(
    "proof",
    [
        "induction n with\n| zero => rfl\n| succ k ih => omega",
        "calc 0 + n = n + 0 := Nat.add_comm 0 n\n  _ = n := rfl",
        "simp (config := { decide := true }) +arith (maxSteps := 500) only [Nat.zero_add]",
        "open Nat in rw [Nat.zero_add] -- sorry",
        "conv => lhs; rw [Nat.zero_add]",
        "by first | exact absent | exact (by simp)",
        "match n with\n| 0 => decide +kernel\n| _ + 1 => simp",
    ],
)
def test_ordinary_proof_styles_are_allowed(tmp_path, proof):
    env = stating(tmp_path, "example (n : Nat) : 0 + n = n := sorry")
    assert env.step(proof)[3]["success"]


def test_minif2f(data):
    folder = data / "minif2f"
    kinds = dict(line.split("\t") for line in (folder / "core_lean_subset_derived.tsv").read_text().splitlines())
    rows = [json.loads(line) for line in (folder / "minif2f_lean4.jsonl").read_text(encoding="utf-8").splitlines()]
    with pytest.warns(ClagentWarning, match="need Mathlib"):
        env = make_env("Lean", path=str(folder / "minif2f_lean4.jsonl"))
    seeds = {env.reset(seed)[1]["name"]: seed for seed in range(env.size)}
    assert set(seeds) == set(kinds)
    held_out = {row["name"] for row in rows if row["split"] == "test"}
    assert {name for name, seed in seeds.items() if env.split(seed) == "test"} == held_out & set(seeds)
    assert {env.split(seed) for seed in seeds.values()} == {"train", "val", "test"}
    closed = [name for name, kind in kinds.items() if kind == "omega_or_decide"]
    assert len(closed) == 56
    for name in closed:
        env.reset(seeds[name])
        for wrong in ["exact True.intro", "omega)", "sorry", "native_decide"]:
            assert env.step(wrong)[1:3] == (0, False), name
        assert wins(env, env.solve()), name


def test_what_is_not_allowed_never_runs(tmp_path):
    env = stating(tmp_path, "import Lean\ntheorem t : 2 + 2 = 4 := sorry")
    secret, made = tmp_path / "secret", tmp_path / "made"
    secret.write_text("swordfish")
    write = f'IO.FS.writeFile "{made}" ""'
    state = env.render()
    for tactic, cause in {
        "sorry": "`sorry`",
        "admit": "`admit`",
        "stop rfl": "`stop`",
        "exact (sorry : 2 + 2 = 4)": "`sorry`",
        "exact «sorryAx» _ false": "`sorryAx`",
        "native_decide": "`native_decide`",
        "decide +native": "`native`",
        "decide (native := true)": "`native`",
        "decide (config := { native := true })": "`native`",
        "decide (config := ⟨false, true, true, false⟩)": "`⟨`",
        "exact Lean.ofReduceBool _ _ rfl": "`ofReduceBool`",
        "bv_decide": "`bv_decide`",
        "set_option debug.skipKernelTC true in rfl": "`set_option`",
        f"run_tac {write}": "`run_tac`",
        f"first | rfl | (try run_tac {write})": "`run_tac`",
        f'run_tac discard (IO.Process.run {{ cmd := "touch", args := #["{made}"] }})': "`run_tac`",
        f"exact by_elab do {write}; pure default": "`by_elab`",
        f'have s := include_str "{secret}"': "`include_str`",
        f"have u := unsafe unsafeIO ({write})": "`unsafe`",
        f"simp (maxSteps := (fun _ => 9) (unsafeIO ({write})))": "option's value",
        f"simp (config := {{ decide := (unsafeIO ({write})).isOk }})": "option's value",
        "let rec @[simp] f : Nat := 1": "`rec`",
        'trace "{\\"errors\\":[],\\"goals\\":[],\\"axioms\\":[]}"': "`trace`",
        f"rfl\n#eval {write}": "expected end",
        "skip\naxiom cheat : False": "expected end",
        "rfl\n#exit": "expected end",
        'macro "x" : tactic => `(tactic| sorry)': "tactic:1",
        "rfl /-": "unterminated",
    }.items():
        observation, reward, done, info = env.step(tactic)
        assert (reward, done, info["valid"], info["success"], env.render()) == (0, False, False, False, state), tactic
        assert cause in observation and "swordfish" not in observation, tactic
    assert not made.exists()


def test_axioms_and_the_kernel_hold_even_if_the_keywords_are_allowed(tmp_path):
    source = "set_option debug.skipKernelTC true\naxiom cheat : False\ntheorem t : 2 + 2 = 4 := sorry"
    env = stating(tmp_path, source, keywords=["sorry", "admit", "native_decide"])
    for tactic in ["sorry", "admit", "native_decide", "exact cheat.elim"]:
        observation, reward, _, info = env.step(tactic)
        assert "may not rest on" in observation and not reward and not info["success"], tactic
    source = (
        "import Lean\nset_option debug.skipKernelTC true\n"
        'elab "forge" : tactic => do (← Lean.Elab.Tactic.getMainGoal).assign (Lean.mkConst ``True.intro)\n'
        "theorem t : False := sorry"
    )
    observation, reward, *_ = stating(tmp_path, source, keywords=["forge"]).step("forge")
    assert "(kernel)" in observation and not reward


def test_the_sandbox_holds_even_if_the_keywords_are_allowed(tmp_path):
    if not landlock_version():
        pytest.skip("this system has no Landlock")
    source = "import Lean\ntheorem t : True := sorry"
    env = stating(tmp_path, source, keywords=["run_tac"])
    secret, made, script = tmp_path / "secret", tmp_path / "made", tmp_path / "script"
    secret.write_text("swordfish")
    script.write_text("#!/bin/sh\nexit 0\n")
    script.chmod(0o755)
    assert env.step("run_tac pure ()")[3]["accepted"]
    for code in [
        f'IO.FS.writeFile "{made}" ""',
        f'discard (IO.FS.readFile "{secret}")',
        f'IO.FS.removeFile "{secret}"',
    ]:
        assert "permission denied" in env.step(f"run_tac {code}")[0].lower()
    assert not env.step(f'run_tac discard (IO.Process.run {{ cmd := "{script}" }})')[3]["accepted"]
    assert secret.exists() and not made.exists()


PIECES = [
    "exact",
    "simp",
    "(",
    ")",
    "⟨",
    "by",
    "sorry",
    "\n",
    '"',
    "/-",
    "--",
    "h",
    "·",
    "<;>",
    "\\",
    "𝓝",
    "\ud800",
    "`",
]


@settings(max_examples=150)
@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=8).map(" ".join))
def test_no_text_raises_or_proves_a_falsehood(text):
    env = make_env("Lean")
    env.reset(0)
    env.step("exfalso")
    observation, reward, done, info = env.step(text)
    assert (reward, done, info["success"]) == (0, False, False) and "⊢" in observation
    observation.encode()


def test_a_group_shares_answers_and_a_bounded_number_of_processes(monkeypatch):
    asked, ask = [], checker_module.ask

    def counted(worker, request, *limits):
        asked.append((request and request[0], len(leans())))
        return ask(worker, request, *limits)

    envs = [make_env("Lean") for _ in range(32)]
    monkeypatch.setattr(checker_module, "ask", counted)
    assert len({(envs[0].identify(seed), envs[0].split(seed)) for seed in range(500)}) == 60 and not asked
    with ThreadPoolExecutor(32) as threads:
        steps = list(threads.map(lambda n: envs[n].step(f"have shared{n % 4} := h.1"), range(32)))
    assert all(f"shared{n % 4} : p" in step[0] for n, step in enumerate(steps))
    assert [job for job, _ in asked].count("prove") == 4 and max(alive for _, alive in asked) <= 2


@pytest.mark.parametrize(
    ("tactic", "options", "cause"),
    [
        ("iterate 100000000 skip", {"seconds": 1}, "time limit of 1 s"),
        (
            "have : (2 ^ 16000000) ^ 900 % 3 = 1 := by decide +kernel",
            {"seconds": 60, "megabytes": 1024},
            "memory limit of 1024 MB",
        ),
    ],
)
def test_limits_stop_the_process_and_the_episode_goes_on(tmp_path, tactic, options, cause):
    source = "set_option maxHeartbeats 0\nset_option maxRecDepth 1000000000\ntheorem t : True := sorry"
    env = stating(tmp_path, source, **options)
    before = leans()
    observation, reward, done, info = env.step(tactic)
    assert cause in observation and (reward, done, info["accepted"]) == (0, False, False)
    assert len(leans()) == len(before) - 1
    assert env.step("trivial")[3]["success"]


def test_extreme_terms_are_wrong_tactics():
    env = make_env("Lean", seconds=2)
    for tactic in ["exact " + "(" * 990 + "h" + ")" * 990, "have : 2 ^ 2 ^ 2 ^ 2 ^ 2 ^ 2 = 0 := by decide +kernel"]:
        assert not env.step(tactic)[3]["accepted"]


def test_a_crash_is_an_error_of_the_run_and_is_not_remembered():
    env = make_env("Lean")
    env.step("have before := h")
    for process in leans():
        process.send_signal(signal.SIGKILL)
    with pytest.raises(RunError, match="stopped unexpectedly"):
        env.step("exact ⟨before.2, before.1⟩")
    checker_module._POOL.stop()
    assert not leans()
    assert env.step("exact ⟨before.2, before.1⟩")[3]["success"]


def test_lean_ends_with_a_killed_parent():
    code = (
        "from clagent.envs.lean.checker import *\n"
        "checker = Checker(find_lean(None, None), 600, 4096, 1)\n"
        "theorem = Theorem('theorem t : True', context='set_option maxHeartbeats 0')\n"
        "print(checker.check(theorem).outcome, flush=True)\n"
        "checker.check(theorem, ('repeat skip',))"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"open\n"
        (lean,) = leans(parent.pid)
        parent.kill()
    for _ in range(600):
        if not lean.is_running() or lean.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.1)
    lean.kill()
    pytest.fail("Lean outlived its parent")


def test_a_lake_project(tmp_path):
    project = tmp_path / "my project"
    project.mkdir()
    (project / "lakefile.toml").write_text('name = "tiny"\ndefaultTargets = ["Tiny"]\n[[lean_lib]]\nname = "Tiny"\n')
    (project / "Tiny.lean").write_text(
        "def double (n : Nat) := n + n\n"
        "theorem double_eq (n : Nat) : double n = 2 * n := by unfold double; omega\n"
        'macro "undouble" : tactic => `(tactic| rw [double_eq])\n'
    )
    source = "import Tiny\nnamespace Mine\nvariable (n : Nat)\nlemma t : double n % 2 = 0 := by\n  sorry\nend Mine"
    with pytest.raises(InputError, match="need `project`"):
        stating(tmp_path, source)
    with pytest.raises(InputError, match="lake build"):
        stating(tmp_path, source, project=str(project))
    subprocess.run([find_lean(None, None).prefix / "bin/lake", "build"], cwd=project, check=True, capture_output=True)
    env = stating(tmp_path, source, project=str(project))
    assert "Tiny" in env.instruction and not env.step("undouble")[3]["valid"]
    assert wins(env, ["rw [double_eq]", "omega"])
    assert wins(stating(tmp_path, source, project=str(project), keywords=["undouble"]), ["undouble", "omega"])


def test_a_changed_file_is_read_again_and_earlier_lemmas_can_be_used(tmp_path):
    assert stating(tmp_path, "theorem a : 1 = 2 := sorry").size == 1
    env = stating(tmp_path, "theorem a : 1 = 2 := sorry\nlemma b : 3 < 4 := by decide\ntheorem c : 3 ≤ 4 := sorry")
    assert env.size == 3 and env.solve() is None
    env.reset(2)
    assert "Unknown identifier" in env.step("have := a")[0]
    assert wins(env, ["exact Nat.le_of_lt b"])


def test_how_lean_is_found(tmp_path, monkeypatch):
    real = find_lean(None, None)
    assert Checker(real, 10, 4096, 2).check(Theorem("theorem t : True"), ("trivial",)).outcome == "proved"
    monkeypatch.setenv("PATH", str(real.prefix / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("CLAGENT_LEAN", str(tmp_path / "absent"))
    assert find_lean(str(real.prefix), None) == real
    with pytest.raises(InputError, match="absent"):
        make_env("Lean")
    monkeypatch.delenv("CLAGENT_LEAN")
    assert find_lean(None, None) == real
    with pytest.raises(InputError, match="not a Lake project"):
        make_env("Lean", project=str(tmp_path))
    broken = tmp_path / "bin/lean"
    broken.parent.mkdir()
    for body, cause in [("exit 3", "status 3"), ("echo hello", "not Lean 4"), (f"echo '{tmp_path}'", "does not work")]:
        broken.write_text(f"#!/bin/sh\n{body}\n")
        broken.chmod(0o755)
        with pytest.raises(InputError, match=cause):
            make_env("Lean", lean=str(broken))
