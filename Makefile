PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
LEAN := $(CURDIR)/.tools/lean
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
export PATH := $(BIN):$(PATH)
FURTHER := test-scale test-slow test-vllm test-rest

.PHONY: run setup test test-all $(FURTHER) lint lab export docs lock reproduce

run: setup ## Train on three games in a row; ARGS="method=baseline seed=1" changes the run
	.venv/bin/clagent run $(ARGS)

setup: .venv/.installed

# torch goes first and alone, so that a build which is already at hand is not replaced.
.venv/.installed: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else "The locked versions need Python 3.11 to 3.13: make PYTHON=...")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint requirements.lock torch
	.venv/bin/pip install --quiet --constraint requirements.lock --editable ".[dev]"
	touch $@

# Tests run side by side, one thread each. Without compiled files, every process would compile its imports again.
test $(FURTHER): export OMP_NUM_THREADS = 1
test $(FURTHER): export PYTHONDONTWRITEBYTECODE =
test $(FURTHER): export PYTHONPATH = $(CURDIR)/tests/startup

test: setup ## The notebooks, then pytest
	CUDA_VISIBLE_DEVICES= .venv/bin/nbdev-test
	.venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not (lean or reasoning_gym or scale or slow or vllm or wheel)"

test-all: test .tools/lean/bin/lean ## Then, with more installed, all the other tests
	$(MAKE) $(FURTHER)

# Ray's workers would otherwise give way to whatever runs beside them.
test-scale: .venv/.extras ## Real Ray, verl and TRL
	.venv/bin/nbdev-test --flags scale --file-glob 'verl*.ipynb' nbs/backends
	RAY_worker_niceness=0 scripts/loopback_only .venv/bin/pytest -m scale

test-slow: setup ## Whole commands that are stopped, killed and resumed, and the manual's code
	.venv/bin/pytest -m slow

test-vllm: .tools/vllm/.installed
	scripts/loopback_only .tools/vllm/bin/python -m pytest -m vllm tests/test_vllm.py

test-rest: .venv/.extras .tools/lean/bin/lean ## Lean, reasoning-gym and the wheel
	.venv/bin/nbdev-test --flags reasoning_gym nbs/envs/reasoning_gym.ipynb
	CLAGENT_LEAN="$(LEAN)/bin/lean" .venv/bin/pytest -m "lean or reasoning_gym or wheel"

.venv/.extras: .venv/.installed
	.venv/bin/pip install --quiet --constraint requirements.lock --editable ".[bench,reasoning-gym,verl]"
	touch $@

.tools/vllm/.installed: .venv/.extras tests/vllm.lock
	.venv/bin/python -m venv --clear --without-pip .tools/vllm
	.venv/bin/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.tools/vllm/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	.venv/bin/pip --python .tools/vllm/bin/python install --quiet --no-deps --no-compile --requirement tests/vllm.lock
	touch $@

.tools/lean/bin/lean:
	@test -n "$(CONDA)" || { echo "Installing Lean needs micromamba, mamba or conda."; exit 1; }
	$(CONDA) create --yes --quiet --prefix "$(LEAN)" --override-channels --channel conda-forge lean4=4.33.0

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

lab: setup # in a container, the only user is often root
	.venv/bin/jupyter lab --ip 127.0.0.1 $(if $(filter 0,$(shell id -u)),--allow-root) --LabApp.news_url=None \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate --LabApp.extension_manager=readonly

export: setup ## After editing a notebook
	.venv/bin/ruff format nbs
	.venv/bin/nbdev-clean
	.venv/bin/nbdev-export
	.venv/bin/python scripts/key_reference.py

docs: setup .tools/quarto/bin/quarto ## The site, in _docs
	$(CONDA) run --prefix "$(CURDIR)/.tools/quarto" .venv/bin/python scripts/build_site.py

.tools/quarto/bin/quarto:
	@test -n "$(CONDA)" || { echo "Installing quarto needs micromamba, mamba or conda."; exit 1; }
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.tools/quarto" --override-channels --channel conda-forge quarto

lock: setup ## Record the versions that .venv has now
	.venv/bin/pip list --format freeze --exclude clagent --exclude pip | sed 's/+.*//' > requirements.lock

reproduce: setup ## The measured figures of the manual
	@test -n "$$CLAGENT_TEST_DATA" || { echo "This needs CLAGENT_TEST_DATA: see nbs/manual/architecture.md."; exit 1; }
	.venv/bin/python benchmarks/full_games.py
	.venv/bin/python benchmarks/learning.py
	.venv/bin/python benchmarks/text_stream.py
	.venv/bin/python benchmarks/memories.py
	.venv/bin/python benchmarks/methods.py
	.venv/bin/python benchmarks/flagship.py
	.venv/bin/python benchmarks/online.py
	.venv/bin/python benchmarks/agents.py
	.venv/bin/python benchmarks/graph.py
	.venv/bin/python benchmarks/environments.py
	.venv/bin/python benchmarks/growth.py
	.venv/bin/pip install --quiet --constraint requirements.lock --editable ".[bench]"
	for work in bandit gsm8k long sokoban; do .venv/bin/clagent bench $$work --json > figures/bench_$$work.json || exit; done
