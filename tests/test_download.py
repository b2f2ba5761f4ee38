"""Models load from an empty cache and from any part of one. The Hub is a stand-in on loopback."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from servers import serving

LOAD = """
import os
from pathlib import Path
from unittest import mock

from clagent.core import embedding
from clagent.config.training import Config
from clagent.policy.model import load_model
from clagent.policy.model_files import check_source


def chat():
    check_source("model_path", "tests/chat", "config.json")
    tokenizer = load_model(Config(model_path="tests/chat", system={"device": "cpu"}))[1]
    return tokenizer.apply_chat_template([{"role": "user", "content": "Up or Down?"}], return_dict=False)


def embedder():
    embedding._model.cache_clear()
    return embedding.embed("tests/embedder", ["Up or Down?"]).tolist()


modules = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
for load, more in (chat, ["chat_template.jinja", "generation_config.json"]), (embedder, modules):
    first = load()
    (snapshot,) = Path(os.environ["HF_HOME"]).glob(f"hub/models--tests--{load.__name__}/snapshots/*")
    for name in "model.safetensors", "tokenizer.json", "tokenizer_config.json", *more:
        (snapshot / name).unlink()
        assert load() == first and (snapshot / name).exists(), name

for name in "tests/embedder", "tests/encoder", "tests/static":
    embedding.embed(name, ["-"])
    embedding._model.cache_clear()
    with mock.patch("httpx.Client.send", side_effect=SystemExit(f"{name} is cached, and the Hub was asked")):
        embedding.embed(name, ["-"])
"""


def test_an_empty_or_partial_cache_is_filled(tiny, minilm, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, StaticEmbedding

    encoder = shutil.copytree(minilm, tmp_path / "encoder", ignore=shutil.ignore_patterns("modules.json", "1_Pooling"))
    trunk, pooling, normalize = SentenceTransformer(str(minilm), device="cpu")
    SentenceTransformer(modules=[trunk, pooling, Dense(384, 8), normalize]).save(
        str(tmp_path / "embedder"), create_model_card=False
    )
    SentenceTransformer(modules=[StaticEmbedding(trunk.tokenizer, embedding_dim=8)]).save(
        str(tmp_path / "static"), create_model_card=False
    )
    folders = {"chat": Path(tiny), "embedder": tmp_path / "embedder", "encoder": encoder, "static": tmp_path / "static"}

    def hub(request):
        repository, _, place = request.path.removeprefix("/tests/").partition("/resolve/")
        headers = {"X-Repo-Commit": "1" * 40}
        if repository not in folders or not (file := folders[repository] / place.partition("/")[2]).is_file():
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, ""
        return 200, headers | {"ETag": hashlib.sha256(bytes(file)).hexdigest()}, file.read_bytes()

    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with serving(hub) as server:
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": server.url, "no_proxy": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", LOAD], env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
