"""The graph agent with no training, on the graph that its rules were developed with."""

import json
import runpy
from contextlib import closing
from pathlib import Path
from statistics import multimode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clagent
from clagent.cli.main import main
from clagent.core.errors import InputError
from clagent.rdf.graph import open_graph
from clagent.rdf.questions import read_questions
from clagent.rdf.sparql import run_table

GRAPHS = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "graph_questions.py"))


@pytest.fixture(scope="module")
def university(tmp_path_factory, minilm):
    return GRAPHS["write"]("university", tmp_path_factory.mktemp("university"))


@pytest.fixture(scope="module")
def agent(university):
    with closing(clagent.load_graph_agent(university[0])) as agent:
        yield agent


def test_every_kind_of_question_is_answered_by_the_query_that_is_shown(agent, university):
    path, cases = university
    for _, text, gold in cases:
        answer = agent.ask(text)
        assert GRAPHS["is_exact"](answer.values, gold), (text, answer)
        if answer.values:
            assert run_table(open_graph(path), answer.sparql, 5, 1000).values == answer.values
        else:
            assert answer.notices


def test_three_columns_are_read_as_turtle_is(tmp_path, university):
    (path := tmp_path / "university.tsv").write_text(GRAPHS["_columns"](GRAPHS["university"]()[0]))
    with closing(clagent.load_graph_agent(path)) as agent:
        missed = [text for _, text, gold in university[1] if not GRAPHS["is_exact"](agent.ask(text).values, gold)]
    assert not missed


@pytest.mark.parametrize(
    ("question", "notice"),
    [
        ("Which students failed Genetics?", 'I could not use "failed".'),
        ("Are all professors tenured?", "I could not use"),
        ("Which courses last longer than 2 weeks?", "I could not use"),
        ("Which students take only Genetics?", 'I could not use "only".'),
        ("Which students were born in 1998 or 2005?", "I could not use"),
        ("Which students are from Denmark?", 'I could not use "Denmark".'),
        ("Which professors are untenured?", 'I could not use "untenured".'),
        ("Is the youngest student from Spain?", 'I could not use "youngest".'),
        ("Which professors were hired last year?", "I could not use"),
        ("Which professors do not teach more than 1 course?", "I could not use"),
        ("How many salaries are above 70000?", "I could not use"),
        ("Are the professors tenured?", "I could not use"),
        ("Which students take just Genetics?", 'I could not use "just".'),
        ("Which students take every course?", 'I could not use "every".'),
        ("Which courses have between 2 and 6 hundred credits?", "I could not use"),
        ("Which professors earn more than 60.000?", "I could not use"),
        ("What is the salary of Gomez?", "Which Gomez do you mean?"),
    ],
)
def test_it_says_why_it_gives_no_values(agent, question, notice):
    answer = agent.ask(question)
    assert not answer.values and answer.notices[0].startswith(notice)


@pytest.mark.parametrize(
    ("question", "same"),
    [
        ("Which courses have up to 5 credits?", "Which courses have fewer than 6 credits?"),
        ("Who was hired from 2000 to 2010?", "Who was hired after 1999 and before 2011?"),
    ],
)
def test_two_wordings_agree(agent, question, same):
    assert agent.ask(question).values == agent.ask(same).values != []
    assert agent.ask("Which faculties except Physics are in Leiden?").values == ["Computer Science"]


def test_numbers_as_text_and_namesakes_of_two_kinds(tmp_path, minilm):
    (path := tmp_path / "pets.ttl").write_text(
        '@prefix : <urn:x:> . :a a :Dog; :label "Bella"; :weight 12 . :b a :Cat; :label "Bella"; :weight "4" .'
    )
    with closing(clagent.load_graph_agent(path)) as agent:
        assert agent.ask("What is the total weight?").values == ["16"]
        assert agent.ask("What is the weight of Bella?").notices[0].startswith("Which Bella do you mean?")
        assert agent.ask("What is the weight of Bella?", lambda asked: "2").values == ["4"]


def test_the_user_says_which_one_is_meant(agent):
    answers = {agent.ask("What is the salary of Gomez?", lambda asked, n=n: n).values[0] for n in "12"}
    assert answers == {agent.ask(f"What is the salary of {name} Gomez?").values[0] for name in ("Clara", "Pavel")}


WORDS = """which who how many is does not no the of in by and or each most more than between same average top 3 2001
    oldest students professors salary mentor advisor Genetics Physics Gomez 's , [ ] " } second sorted tenured"""


@settings(max_examples=150)
@given(st.lists(st.sampled_from(WORDS.split()), min_size=1, max_size=8))
def test_any_words_get_an_answer_or_a_reason(agent, words):
    answer = agent.ask(" ".join(words))
    assert answer.values or answer.notices
    assert not any("valid SELECT" in notice for notice in answer.notices)


def test_a_correction_is_kept_and_helps_with_other_questions(university, tmp_path, capsys):
    def ask(*words):
        assert main(["kg", "ask", str(university[0]), *words, "--memory", str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert ask("Who is the padrino of Irene Ivanov?")["values"] == []
    assert "mentor" in ask("Who is the padrino of Boris Costa?", "--answer", "Karla Ferrari")["sparql"]
    assert ask("How many professors have no padrino?")["values"] == ["3"]
    ask("Who is the rector?", "--answer", "Ida Nowhere")
    with closing(clagent.load_graph_agent("geography", memory=tmp_path)) as other:
        assert other.ask("Who is the rector?").values == []
    assert ask("Who is the rector?")["values"] == ["Ida Nowhere"]
    ask("Who is the former mentor of Boris Costa?", "--answer", "Karla Ferrari")
    assert ask("Who is the former advisor of Olga Ferrari?")["values"] == []


def test_questions_with_answers_teach_it_with_or_without_a_run(university, tmp_path):
    students = [record for record in GRAPHS["university"]()[0] if "advisor" in record]
    advisors = [record["advisor"]["label"] for record in students]
    rows = [f"How many disciples does {name} have?\t{advisors.count(name)}" for name in dict.fromkeys(advisors)]
    rows += [f"Who is the padrino of {each['label']}?\t{each['advisor']['label']}" for each in students[:20]]
    (path := tmp_path / "questions.tsv").write_text("\n".join(rows))
    words = [f"kg.questions=[{path}]"]
    run = clagent.train(
        "graph", [*words, f"kg.graph={university[0]}", "kg={steps:6,frames:128,tools:[]}"], tmp_path / "r"
    )
    assert run.results["scores"]["trained"]["all"]["exact"] == 1
    for source, overrides in (run.folder, []), (university[0], words):
        with closing(clagent.load_graph_agent(source, overrides)) as agent:
            assert agent.ask("Which professor has the most disciples?").values == sorted(multimode(advisors))


def test_a_notebook_shows_labels_as_text(tmp_path, minilm):
    (path := tmp_path / "odd.tsv").write_text("Ada\tmotto\t<script>$x^</script>\nBo\tmotto\tOnward")
    with closing(clagent.load_graph_agent(path)) as agent:
        page = agent.ask("What is the motto of Ada?")._repr_html_()
    assert "<script>" not in page and all(part in page for part in ("&lt;script&gt;", "<table", "SELECT", "<img"))


@pytest.mark.parametrize("wording", ["{en: 'Is\xa0it?'}", "Is\xa0it?", "[{string: 'Is it?'}]"])
@pytest.mark.parametrize("blank", ["question: {en: }", "question:", "id: 2"])
def test_a_question_file_reads_alike_and_names_an_empty_question(tmp_path, wording, blank):
    graph, path, rest = open_graph("geography"), tmp_path / "questions.yml", "\n  answers: [{boolean: true}]\n"
    path.write_text(text := f"questions:\n- question: {wording}{rest}", "utf-8")
    assert [question.text for question in read_questions(str(path), graph)] == ["Is it?"]
    path.write_text(f"{text}- {blank}{rest}", "utf-8")
    with pytest.raises(InputError, match="question 2: it is empty"):
        read_questions(str(path), graph)


def test_ck25_is_scored_from_its_own_file(data, minilm, capsys):
    graph, questions = (str(data / "ck25" / name) for name in ("prod-inst.ttl", "questions.yml"))
    assert main(["kg", "score", graph, questions, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["questions"]
    assert len(rows) == 50 and [row["f1"] for row in rows[:12:2]] == [1] * 6
