"""Files as Windows saves them, in a folder with an awkward name, under a locale that knows only ASCII."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from markdown_it import MarkdownIt

import clagent
from clagent.config.load import load_config

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": None}
ENCODINGS = ["utf-8-sig", "utf-16", "cp1252"]
TAG = "=Café <img src=x> $\\frac{$ [a](b)"
PLUGIN = f"""import clagent

@clagent.register_env({TAG!r})
class Tea(clagent.Env):
    max_actions = 1

    def reset(self, seed=None):
        return f"Thé {{seed % 50}} <script>?", {{}}

    def actions(self):
        return ["Thé", "Café"]

    def step(self, action):
        return "Voilà", float(action == "Thé"), True, {{"success": action == "Thé", "valid": True}}
"""
TEMPLATE = """{% for m in messages %}<|start|>« {{ m.role }} »
{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>« assistant »
{% endif %}"""
INSTRUCTION = "Réponds : ${x}$ coûte 5 €"
CONFIGURATION = f"""# Réglages
tasks: ['{TAG}', quiz.csv]
plugins: [tea.py]
chat_template: chat.jinja
trainer: {{general_text: general.txt, general_tokens: 8, test_freq: 0}}
custom_envs:
  '{TAG}':
    env_instruction: '{INSTRUCTION.replace("${", chr(92) + "${")}'
"""
OUT = "essai n°1 \"'); $(x) {0}"


def save(path, text, encoding):
    Path(path).write_bytes(text.replace("\n", "\r\n").encode(encoding))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_settings_read_the_same_in_each_encoding(encoding, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("settings.ini", "[clagent]\nruns_dir = D:\\mes données\n", encoding)
    save("mes réglages.yaml", "chat_template: |\n  « {{ a }} »\n  b\n", encoding)
    save("mine.yaml", "defaults:\n  - mes réglages\n" + CONFIGURATION.replace("chat_template", "# none"), encoding)
    config = load_config("mine.yaml")
    assert (config.system.runs_dir, config.chat_template) == ("D:\\mes données", "« {{ a }} »\nb\n")
    assert config.custom_envs[TAG].env_instruction == INSTRUCTION


@pytest.fixture(scope="module")
def foreign(cli, small, tmp_path_factory):
    home = tmp_path_factory.mktemp("foreign") / "Mes données"
    home.mkdir()
    rows = "".join(f"Été {n}, où ?;{['forêt', 'île'][n % 2]}\n" for n in range(40))
    save(home / "quiz.csv", f"Question;Label\n{rows}", "cp1252")
    save(home / "mine.yaml", CONFIGURATION, "utf-16")
    save(home / "tea.py", PLUGIN, "utf-8-sig")
    save(home / "chat.jinja", TEMPLATE, "cp1252")
    save(home / "general.txt", "L'été est là.\nÇa va.", "utf-16")
    save(home / "settings.ini", "[clagent]\n; hôte\nfigures_dir = my figures\n", "utf-8-sig")

    def run(*words):
        done = cli(*words, cwd=home, env=ASCII)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("run", "mine.yaml", *small, "steps_per_task=1", "--out", OUT)
    return SimpleNamespace(cli=run, home=home, run=clagent.load_run(home / OUT))


@pytest.mark.slow
def test_the_model_sees_the_text_that_was_typed(foreign):
    lines = (foreign.run.folder / "episodes/test_2.jsonl").read_text().splitlines()
    prompts = {episode["task"]: episode["turns"][0]["prompt"] for episode in map(json.loads, lines)}
    assert all(text in prompts[TAG] for text in ("« user »\n", INSTRUCTION, "Thé"))
    assert "Été" in prompts["quiz.csv"] and "\r" not in "".join(prompts.values())


@pytest.mark.slow
def test_it_resumes_and_is_scored(foreign):
    results, folder = foreign.run.results, shutil.copytree(foreign.run.folder, foreign.home / "déjà vu")
    shutil.rmtree(folder / "checkpoints/global_step_2")
    save(folder / "results.json", json.dumps(results | {"status": "interrupted"}, indent=1), "utf-8-sig")
    assert json.loads(foreign.cli("resume", folder, "plugins=[tea.py]", "--json"))["success"] == results["success"]
    assert json.loads(foreign.cli("eval", folder, "plugins=[tea.py]", "--json"))["success"] == results["success"][-1]


@pytest.mark.slow
def test_names_stay_text_in_the_report(foreign):
    foreign.cli("report", OUT)
    (folder,) = (foreign.home / "my figures").iterdir()
    page = MarkdownIt("js-default", {"html": True}).render((folder / "report.md").read_text(encoding="utf-8"))
    assert "=Café &lt;img src=x&gt; $\\frac{$ [a](b)" in page
    assert r"\$\textbackslash{}frac\{\$" in (folder / "report.tex").read_text(encoding="utf-8")
    with (folder / "stages_1.csv").open(encoding="utf-8") as file:
        assert {row["task"] for row in csv.DictReader(file)} == {f"'{TAG}", "quiz.csv"}


@pytest.mark.slow
def test_names_stay_text_in_the_notebook(foreign):
    cells = nbformat.read(foreign.run.folder / "notebook.ipynb", 4).cells
    pages = [output.get("data", {}).get("text/html", "") for cell in cells for output in cell.get("outputs", [])]
    pages = [*filter(None, pages), clagent.show_episodes(foreign.run)._repr_html_()]
    assert len(pages) >= 3 and all("&lt;img" in page and "<img" not in page and "<script" not in page for page in pages)


@pytest.mark.slow
def test_the_saved_settings_can_be_run_again(foreign):
    assert load_config(foreign.run.folder / "config.yaml") == foreign.run.config
