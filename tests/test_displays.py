"""What a notebook shows of a run, its episodes and its environments."""

import re
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from matplotlib.backends.backend_agg import FigureCanvasAgg

import clagent
from clagent.eval.figures import run_figure


def page_of(shown):
    return BeautifulSoup(shown._repr_html_(), "html.parser")


@pytest.fixture
def table_with_a_gap(tmp_path):
    rows = "".join(f"Is {n} even?,{'no' if n % 2 else 'yes'}\n" for n in range(40))
    (path := tmp_path / "gap.csv").write_text(f"question,answer\n{rows}Is it?,-\n")
    return path


def test_each_score_stands_under_its_task_and_the_warnings_below(train, table_with_a_gap):
    tasks = ["Colours", "Animals", "MiniBandit", "MiniSokoban", "Gap"]
    with pytest.warns(clagent.ClagentWarning, match="no answer") as caught:
        run = train(f"tasks=[{','.join(tasks)}]", "steps_per_task=1", f"custom_envs.Gap.env_type={table_with_a_gap}")
    page = page_of(run)
    heads, *rows = ([next(cell.stripped_strings, "") for cell in row(["th", "td"])] for row in page("tr"))
    assert heads[1:] == tasks
    table = {name: cells for name, *cells in rows}
    assert table["random policy"] == [f"{score:.2f}" for score in run.results["random"]]
    assert table["after Animals"] == [f"{score:.2f}" for score in run.results["success"][2]]
    assert f"Warning: {caught[0].message}" in page.text


def test_the_figure_of_one_task_has_whole_titles_and_whole_steps(train):
    run = train("tasks=[Colours]")
    FigureCanvasAgg(figure := run_figure(run.results, run.rows())).draw()
    for axes in figure.axes:
        title = axes.title.get_window_extent()
        assert figure.bbox.contains(*title.p0) and figure.bbox.contains(*title.p1)
        assert all(tick == round(tick) for tick in axes.get_xticks())


def test_the_conflicting_houses_look_different():
    red, blue = (page_of(clagent.make_env(tag)).text for tag in ("ConflictA", "ConflictB"))
    assert red.startswith("Red house") and blue.startswith("Blue house")


def test_a_warning_about_a_cached_table_names_the_callers_line(table_with_a_gap):
    for _ in range(2):
        with pytest.warns(clagent.ClagentWarning) as caught:
            clagent.make_env(str(table_with_a_gap))
        assert {warning.filename for warning in caught} == {__file__}


def test_the_viewer_shows_a_real_run_as_text(train):
    run = train("tasks=[Tagged]", "steps_per_task=1")
    page = clagent.show_episodes(run, "Tagged", limit=2)._repr_html_()
    assert page.count("<summary>Turn ") == 2 * 3 and page.count("<summary>End: ") == 2
    assert "&lt;answer&gt;" in page and "<answer>" not in page
    assert repr(clagent.show_episodes(run.folder, split="train")).startswith("10 train episodes of step 1")


def test_the_viewer_shows_the_board_and_the_whole_prompt(train):
    run = train("method=replay", "tasks=[Colours]", "agent_proxy.turn_notes=true", "max_examples_in_prompt=2")
    shown = repr(clagent.show_episodes(run, limit=1))
    assert re.search(r"board +\d+ (red|blue)\n  prompt ", shown) and shown.count("(From a won episode)") == 2 + 2
    (turn,) = clagent.show_episodes(run, limit=1).episodes[0]["turns"]
    assert turn["recalled"].count("(From a won episode)") == 2
    label = page_of(clagent.show_episodes(run, limit=1)).find("b", string="The memory recalled")
    assert label.find_next_sibling().text == turn["recalled"]


def test_the_viewer_has_the_boards_the_odds_and_the_ending(train):
    run = train("tasks=[MiniSokoban,MiniBandit]", "actor_rollout_ref.rollout.temperature=1")
    view = clagent.show_episodes(run, "MiniSokoban", step=[0, 4], limit=3)
    assert len(view.episodes) == 6 and view._repr_html_().count("<table") == sum(
        len(episode["turns"]) + 1 for episode in view.episodes
    )
    lines = set(page_of(view).stripped_strings)
    for episode in view.episodes:
        assert episode["end"]["ending"] == ("it won" if episode["success"] else "its actions ran out")
        for turn in episode["turns"]:
            odds = {name: share for (name,), _, share in turn["probabilities"]}
            assert len(odds) == 4 and sum(odds.values()) == pytest.approx(1, abs=1e-3)
            assert max(odds, key=odds.get) == turn["actions"][0]
            assert {f"{share:.2f} {name}" for name, share in odds.items()} <= lines
    assert repr(clagent.show_episodes(run, "MiniSokoban", split="train")).startswith("10 train episodes of step 2")


def test_the_example_run_has_won_and_lost_games():
    example = clagent.load_run(Path(__file__).parents[1] / "papermill_runs" / "example")
    assert {episode["success"] for episode in clagent.show_episodes(example, "MiniSokoban").episodes} == {True, False}


def test_the_viewer_draws_a_sudoku_as_a_grid(train):
    run = train("tasks=[Sudoku4x4]", "method=frozen", "steps_per_task=1", "agent_proxy.max_turn=1")
    page = page_of(clagent.show_episodes(run, limit=1))
    assert {tuple(len(row("td")) for row in board("tr")) for board in page("table")} == {(4, 4, 4, 4)}


def test_the_viewer_tells_how_the_episodic_memory_shifted_a_choice(train):
    view = clagent.show_episodes(train("method=frozen", "memory=episodic", "tasks=[Colours]"), limit=1)
    (turn,) = view.episodes[0]["turns"]
    assert any(turn["shifts"].values()) and "It shifts the choice" in page_of(view).text
    assert all(f"{name} {shift:+g}" in page_of(view).text for name, shift in turn["shifts"].items())
