"""`clagent report` on real runs of a tiny model."""

import contextlib
import io
import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy import linalg, stats

import clagent
from clagent.cli.main import main
from clagent.envs.qa.overlap import rouge_l
from clagent.report.load import find_runs
from clagent.report.write import write_report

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
    assert names == ["general_1", "curves_1", "training_1", "stages_1", "retention_1", "overlap_1"]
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


@pytest.fixture(scope="module")
def ordered(train, tmp_path_factory):
    """Two orders, asked for in both ways, with stages of unequal length."""
    home, runs = tmp_path_factory.mktemp("orders"), {}
    common = "steps_per_task={Colours:2,Animals:3}", "trainer.general_tokens=0", "actor_rollout_ref.actor.use_ref=true"
    for method, order, seed, words in [
        *(("baseline", 1, seed, []) for seed in (0, 1)),
        ("baseline", 2, 0, ["task_order=10"]),
        ("baseline", 2, 1, ["tasks=[Animals,Colours]"]),
        *(("frozen", 2, seed, ["task_order=10"]) for seed in (0, 1)),
        ("mix", 2, 0, ["task_order=10"]),
    ]:
        out = home / "runs" / f"{method}_{order}_{seed}"
        runs[method, order, seed] = train(*common, f"method={method}", f"seed={seed}", *words, out=out)
    with mock.patch("matplotlib.figure.Figure.savefig"):  # which is slow
        (summary,) = write_report([home / "runs"], home / "out")["comparisons"]
    groups = {group["label"]: group for group in summary["groups"]}
    return SimpleNamespace(runs=runs, out=home / "out", summary=summary, groups=groups)


def test_orders_are_pooled_and_tasks_are_matched_by_name(ordered):
    assert list(ordered.groups) == ["baseline", "frozen", "mix"]
    assert ordered.summary["orders"] == [["Colours", "Animals"], ["Animals", "Colours"]]
    last = {key: run.results["success"][-1] for key, run in ordered.runs.items() if key[0] == "baseline"}
    colours = [row[order - 1] for (_, order, _), row in last.items()]
    assert np.mean(colours) != np.mean([row[0] for row in last.values()])
    assert ordered.groups["baseline"]["measures"]["final/Colours"]["mean"] == pytest.approx(np.mean(colours))
    row = (
        pd.read_csv(ordered.out / "orders.csv")
        .set_index(["group", "order", "measure"])
        .loc["baseline", 2, "final/Colours"]
    )
    assert (row["stream"], row["mean"]) == ("Animals > Colours", pytest.approx(np.mean(colours[2:])))


def test_differences_use_shared_orders_and_joint_training_meets_each(ordered):
    final = {key: run.results["final_average"] for key, run in ordered.runs.items()}
    expected = {
        "frozen": [final["frozen", 2, seed] - final["baseline", 2, seed] for seed in (0, 1)],
        "mix": [final["mix", 2, 0] - final["baseline", order, 0] for order in (1, 2)],
    }
    for label, gaps in expected.items():
        shown = ordered.groups[label]["difference"]["measures"]["final_average"]
        assert (shown["mean"], shown["n"]) == (pytest.approx(np.mean(gaps)), 2)
    (caution,) = ordered.summary["cautions"]
    assert caution.endswith("Orders run: baseline 1, 2; frozen 2.")


def test_each_order_has_its_own_curves_with_reward_entropy_and_kl(ordered):
    assert set(pd.read_csv(ordered.out / "stages_1_order1.csv").group) == {"baseline", "mix"}
    curves = pd.read_csv(ordered.out / "training_1_order2.csv").query("group == 'baseline'")
    logged = pd.concat(ordered.runs["baseline", 2, seed].metrics for seed in (0, 1)).groupby("step")
    for key in "train/reward", "actor/entropy", "kl_divergence":
        expected = logged[key].mean().dropna().tolist()
        assert expected and curves[curves.measure == key]["mean"].tolist() == pytest.approx(expected, abs=1e-6)


def test_a_total_that_is_shared_out_unevenly_does_not_part_the_orders(train, tmp_path):
    for order in "01", "10":
        train("steps_per_task=null", "trainer.total_training_steps=3", f"task_order={order}", out=tmp_path / order)
    first, second = find_runs([tmp_path])[0]
    assert first.stage_lengths == second.stage_lengths == [2, 1] and first.settings == second.settings


def test_the_latex_has_whole_rows_and_the_best_method_in_bold(ordered):
    text = (ordered.out / "report.tex").read_text(encoding="utf-8")
    tabulars = re.findall(r"\\begin\{tabular\}\{(\w+)\}(.*?)\\end\{tabular\}", text, re.DOTALL)
    assert len(tabulars) == 6 and text.count("{") == text.count("}")
    for columns, body in tabulars:
        assert {line.count(" & ") + 1 for line in body.splitlines() if line.endswith(r"\\")} == {len(columns)}
    by_task, by_order = (body.split(r"\midrule") for _, body in tabulars[1:3])
    assert re.findall(r"^([a-z ]+) &", by_task[2], re.MULTILINE) == ["mix", "untrained", "random policy"]
    rivals = (ordered.groups[label]["by_order"][-1]["measures"] for label in ("baseline", "frozen"))
    best = max(measures["final_average"]["mean"] for measures in rivals)
    assert set(re.findall(r"\\textbf\{(.*?)\}", "".join(by_order))) == {f"{best:.2f}"}  # only order 2 has both


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(ordered, tmp_path):
    run = ordered.runs["baseline", 1, 0]
    shutil.copytree(run.folder, tmp_path / "odd")
    changes = {"tasks": [ODD, r"[a]\undefined~^%#"], "method": "[*]", "warnings": [f"{ODD} " * 500]}
    (tmp_path / "odd/results.json").write_text(json.dumps(run.results | changes))
    with mock.patch("clagent.report.write.charts"):
        write_report([ordered.out.parent / "runs", tmp_path / "odd"], tmp_path / "out")
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{out/report}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, input=b"", capture_output=True)
    assert done.returncode == 0, done.stdout[-2000:]


def test_a_generation_task_is_reported_by_its_mean_rouge_l(train, tmp_path):
    answers = {f"case {n}": f"Up Down {['Left', 'Right'][n % 2]} {n}" for n in range(40)}
    pd.DataFrame(answers.items(), columns=["question", "answer"]).to_csv(tmp_path / "a.csv", index=False)
    run = train(
        f"custom_envs.Say={{env_type:Table,env_config:{{path:{tmp_path / 'a.csv'},scoring:rouge_l}}}}",
        *("tasks=[Say]", "agent_proxy.reply_mode=free", "objective=sft", "steps_per_task=40", "sft.lr=0.02"),
        *("actor_rollout_ref.rollout.response_length=32", "trainer.general_tokens=0", "test_freq=0"),
        out=tmp_path / "run",
    )
    episodes = map(json.loads, (run.folder / "episodes/test_40.jsonl").read_text().splitlines())
    turns = [episode["turns"][0] for episode in episodes]
    mean = np.mean([rouge_l("".join(turn["actions"]), answers[turn["observation"]]) for turn in turns])
    assert 0 < mean < 1 and run.results["measures"][-1][0]["full_marks"] == 0
    assert run.results["final_average"] == clagent.evaluate(run.folder)["success"][0] == pytest.approx(mean)
    with mock.patch("matplotlib.figure.Figure.savefig"):
        write_report([run.folder], tmp_path / "out")
    assert "Final test ROUGE-L on each task" in (tmp_path / "out/report.md").read_text(encoding="utf-8")
    assert set(pd.read_csv(tmp_path / "out/training_1.csv").measure) == {"sft/loss"}


def test_an_earlier_checkpoint_does_not_stand_in_for_the_last(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1/run", tmp_path / "run")
    (run,), _ = find_runs([folder])
    assert run.checkpoint.name == "global_step_4"
    shutil.rmtree(run.checkpoint)
    (run,), _ = find_runs([folder])
    assert run.checkpoint is None
