"""A run that is stopped and resumed is the run that was never stopped."""

import errno
import os
from pathlib import Path

import pytest

import clagent
from clagent.stream import loop

SCHEDULE = "steps_per_task=3", "save_freq=2", "test_freq=2"  # checkpoints at 2, 3 (a boundary), 4 and 6
STOPS = [2, 3, 4, 6]  # before any checkpoint, inside the first task, at the boundary, a step past a checkpoint
KL = "actor_rollout_ref.actor={kl_loss_coef:0.1,kl_reference:task_start}"


def stop_at(patch, stops):
    """Interrupt once at each of the steps `stops`. Returns a list that gathers the steps taken."""
    step, waiting, taken = loop.train_step, list(stops), []

    def interrupted(player, learner, task, config, number, *rest):
        if number in waiting:
            waiting.remove(number)
            raise KeyboardInterrupt
        if learner:
            weights = {name for name, weight in learner.policy.model.named_parameters() if weight.requires_grad}
            own = learner.policy.adapters.parameters
            assert weights == {f"{name}.weight" for name in learner.optimiser.weights if name not in own}
            taken.append((number, {name.rpartition(".")[2] for name in learner.optimiser.weights}))
        return step(player, learner, task, config, number, *rest)

    patch.setattr(loop, "train_step", interrupted)
    return taken


@pytest.fixture(scope="module", params=[(m, e) for m in ("baseline", "olora") for e in ("grpo", "gae")], ids="-".join)
def runs(request, train, tmp_path_factory):
    """An unbroken run, one that was resumed after each of `STOPS`, and the latter's steps with their adapters."""
    method, estimator = request.param
    words = *SCHEDULE, KL, f"method={method}", f"algorithm.adv_estimator={estimator}"
    return whole_and_broken(train, words, tmp_path_factory.mktemp("broken"))


def whole_and_broken(train, words, folder):
    whole = train(*words)
    with pytest.MonkeyPatch.context() as patch:
        taken = stop_at(patch, STOPS)
        for attempt in range(len(STOPS)):
            with pytest.raises(KeyboardInterrupt):
                clagent.resume(folder) if attempt else train(*words, out=folder)
            assert clagent.load_run(folder).results["status"] == "interrupted"
        return whole, clagent.resume(folder), taken


def files(run, pattern):
    return {path.relative_to(run.folder): path.read_bytes() for path in run.folder.rglob(pattern)}


def untimed(run):
    return [{key: row[key] for key in row if "timing" not in key and "per_second" not in key} for row in run.rows()]


def assert_same(whole, broken):
    assert broken.results == whole.results and whole.results["steps"] == [0, 3, 6]
    assert untimed(broken) == untimed(whole)
    for pattern in "*.safetensors", "state.json", "test_*.jsonl":
        assert files(whole, pattern) and files(broken, pattern) == files(whole, pattern)


def test_a_resumed_run_does_not_exit_having_trained_nothing(runs):
    whole, broken, taken = runs
    assert [step for step, _ in taken] == [1, 1, 2, 3, 4, 5, 5, 6]
    assert_same(whole, broken)


@pytest.mark.parametrize(
    "words",
    [
        *(f"method={method}" for method in ("mix", "inclora", "isolated", "ewc", "rehearsal", "inflora")),
        *(f"method={method}" for method in ("ella", "projection", "routed", "gated")),
        "method=noisy",
        "tasks=[Hopeless,Hopeless]",  # warned of at step 5, from the steps before two of the stops
        "method=replay val_frequency=1",
        "method=olora memory=replay example_selection=similar",
        "tasks=[MiniBandit,MiniFrozenLake] warm_start.steps=2",
    ],
)
def test_every_method_resumes_exactly(words, train, tmp_path):
    assert_same(*whole_and_broken(train, [*SCHEDULE, *words.split()], tmp_path)[:2])


def test_the_first_rollout_does_not_run_on_the_base_model(runs):
    for run in runs[:2]:
        assert all(row["actor/grad_norm"] > 0 and abs(row["actor/ppo_kl"]) < 1e-7 for row in run.rows()[1:])


def test_loading_does_not_make_the_first_adapter_trainable(runs):
    whole, _, taken = runs
    second = "adapter_1" if whole.results["method"] == "olora" else "adapter_0"
    assert all(adapters == {"adapter_0" if step <= 3 else second} for step, adapters in taken)


def test_resuming_a_complete_run_changes_nothing(runs):
    before = files(runs[0], "*.*")
    clagent.resume(runs[0].folder)
    assert files(runs[0], "*.*") == before


def test_a_damaged_checkpoint_is_named_and_an_earlier_one_serves(train, monkeypatch, tmp_path):
    stop_at(monkeypatch, [5])
    with pytest.raises(KeyboardInterrupt):
        train(*SCHEDULE, out=tmp_path)
    last = tmp_path / "checkpoints" / "global_step_4"
    (last / "actor" / "stack.safetensors").write_bytes(b"cut short")
    with pytest.raises(clagent.InputError, match=r"stack\.safetensors is missing or damaged"):
        clagent.resume(tmp_path)
    last.rename(tmp_path / "aside")
    assert [row["step"] for row in clagent.resume(tmp_path).rows()] == list(range(7))


def test_a_run_resumes_from_another_working_folder(train, tiny, monkeypatch, tmp_path):
    (tmp_path / "model").symlink_to(tiny)
    monkeypatch.chdir(tmp_path)
    stop_at(monkeypatch, [3])
    with pytest.raises(KeyboardInterrupt):
        train("model_path=model", out="run")
    monkeypatch.chdir("run")
    assert clagent.resume(".").results["status"] == "complete"


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="finds a file by its descriptor")
@pytest.mark.parametrize("first", ["actor/stack.safetensors", ".train_4.jsonl.partial"])
def test_a_full_disk_says_so_and_keeps_the_last_checkpoint(first, train, tmp_path):
    """The disk fills at the file `first`, and stays full unless the run gives back the space that it held."""
    sync, full = os.fsync, []

    def fsync(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if full or (path.endswith(first) and (tmp_path / "checkpoints" / "global_step_3").exists()):
            full.append((tmp_path / ".reserve").exists())
            if full[-1] or not full[0]:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(clagent.RunError, match=r"No space left|disk is full"):
        patch.setattr(os, "fsync", fsync)
        train(*SCHEDULE, "method=olora", out=tmp_path)
    assert "resume" in clagent.load_run(tmp_path).results["error"]["message"]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["global_step_3"]
    assert_same(train(*SCHEDULE, "method=olora"), clagent.resume(tmp_path))
