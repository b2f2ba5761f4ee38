"""`clagent report` on real runs of a tiny model."""

import contextlib
import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy import linalg, stats

from clagent.cli.main import main
from clagent.report.load import find_runs

ODD = "=1+1 <b>&$x_{"


@pytest.fixture(scope="module")
def reported(train, tmp_path_factory):
    home, runs = tmp_path_factory.mktemp("report"), {}
    for method, seeds in {"baseline": (0, 1, 2), "olora": (2, 1, 3), "mix": (0,), "replay": (0,)}.items():
        for seed in seeds:
            steps = ["steps_per_task=3"] * (method == "mix")
            runs[method, seed] = train(f"method={method}", f"seed={seed}", *steps, out=home / f"runs/{method}{seed}")
    for tag in "Colours", "Animals":
        runs[tag] = train(f"tasks=[{tag}]", "test_freq=0", out=home / "alone" / tag)
    shutil.copytree(runs["mix", 0].folder, home / "runs" / "broken")
    (home / "runs/broken/results.json").write_text(json.dumps(runs["mix", 0].results | {"status": "failed"}))
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["report", str(home / "runs"), "--out", str(home / "out"), str(home / "alone"), "--json"]) == 0
    report = json.loads(out.getvalue())
    groups = {group["label"]: group for group in report["comparisons"][0]["groups"]}
    return SimpleNamespace(runs=runs, out=home / "out", report=report, groups=groups)


def test_intervals_and_paired_differences_agree_with_scipy(reported):
    def finals(method, seeds):
        return [reported.runs[method, seed].results["final_average"] for seed in seeds]

    values, shown = finals("baseline", (0, 1, 2)), reported.groups["baseline"]["measures"]["final_average"]
    assert np.ptp(values) > 0
    assert (shown["low"], shown["high"]) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    gap = reported.groups["olora"]["difference"]
    assert gap["seeds"] == [1, 2]
    expected = np.mean(finals("olora", (1, 2))) - np.mean(finals("baseline", (1, 2)))
    assert gap["measures"]["final_average"]["mean"] == pytest.approx(expected)


def test_costs_budgets_and_unfinished_runs(reported):
    costs = {label: {k: v["mean"] for k, v in group["measures"].items()} for label, group in reported.groups.items()}
    assert {label: cost["episodes"] for label, cost in costs.items()} == {
        "baseline": 64,
        "mix": 96,
        "olora": 64,
        "replay": 64,
    }
    assert costs["olora"]["stored_bytes"] / costs["baseline"]["stored_bytes"] == pytest.approx(2, abs=0.05)
    assert costs["replay"]["tokens"] > costs["baseline"]["tokens"]
    assert [costs["mix"][name] for name in ("forgetting", "retention", "plasticity")] == [None] * 3
    for name in "report.md", "report.tex":
        assert "Unequal budgets" in (reported.out / name).read_text(encoding="utf-8")
    assert reported.report["notes"] == ["broken is left out: its status is failed."]


def test_plasticity_is_measured_against_the_single_task_runs(reported):
    table, alone = reported.runs["baseline", 0].results["success"], reported.runs["Animals"].results["success"][1][0]
    first = reported.groups["baseline"]["runs"][0]  # its first stage is the single-task run, exactly
    assert first["plasticity"] == pytest.approx((table[2][1] - alone) / 2)


def test_each_figure_is_beside_its_numbers(reported):
    names = reported.report["comparisons"][0]["figures"]
    assert names == ["general_1", "curves_1", "stages_1", "retention_1", "overlap_1"]
    for name in names:
        assert (reported.out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (reported.out / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    cells = pd.read_csv(reported.out / "stages_1.csv").query("group == 'mix'")
    assert cells["mean"].tolist() == np.ravel(reported.runs["mix", 0].results["success"]).tolist()
    assert cells.stage.tolist()[-1] == "after step 6"


def test_overlap_is_the_mean_squared_cosine_of_the_principal_angles(reported):
    cosines = []
    for seed in 1, 2, 3:
        stack = load_file(reported.runs["olora", seed].folder / "checkpoints/global_step_4/actor/stack.safetensors")
        for key in (key for key in stack if key.endswith("lora_A.adapter_0")):
            cosines.append(np.cos(linalg.subspace_angles(stack[key].T, stack[key[:-1] + "1"].T)))
    (row,) = pd.read_csv(reported.out / "overlap_1.csv").to_dict("records")
    assert (row["group"], row["mean"]) == ("olora", pytest.approx(np.mean(np.square(cosines)), abs=1e-5))


def test_odd_names_stay_text_and_a_report_replaces_only_a_report(reported, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run, out = reported.runs["Colours"], tmp_path / "figures" / "odd"
    shutil.copytree(run.folder, "odd")
    (tmp_path / "odd/results.json").write_text(json.dumps(run.results | {"tasks": [ODD], "method": ODD}))
    shutil.copytree(reported.out, out)
    (out / "mine.csv").write_text("kept")
    assert main(["report", "odd"]) == 0
    assert not (out / "overlap_1.png").exists() and (out / "mine.csv").read_text() == "kept"
    assert set(pd.read_csv(out / "summary.csv").group) == {f"'{ODD}"}
    assert "<b>" not in (out / "report.md").read_text(encoding="utf-8")
    assert r"\&\$x\_\{ & 1" in (out / "report.tex").read_text(encoding="utf-8")
    (out / "report.json").unlink()
    assert main(["report", "odd"]) == 2 and "would overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"status": "running"}, "no finished run"), ({"success": [[0.5]]}, "damaged"), ({"format": 9}, "Upgrade")],
)
def test_a_run_that_cannot_be_reported_is_exit_2(reported, tmp_path, capsys, change, cause):
    run = reported.runs["Colours"]
    assert main(["report", str(tmp_path)]) == 2 and "holds none" in capsys.readouterr().err
    shutil.copytree(run.folder, tmp_path / "run")
    (tmp_path / "run/results.json").write_text(json.dumps(run.results | change))
    assert main(["report", str(tmp_path)]) == 2 and cause in capsys.readouterr().err


def test_an_earlier_checkpoint_does_not_stand_in_for_the_last(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1/run", tmp_path / "run")
    (run,), _ = find_runs([folder])
    assert run.checkpoint.name == "global_step_4"
    shutil.rmtree(run.checkpoint)
    (run,), _ = find_runs([folder])
    assert run.checkpoint is None
