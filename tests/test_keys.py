"""Every configuration key has an effect that a test sees. A new key needs a row in one of three tables."""

import json
import runpy
from collections import Counter
from pathlib import Path

import pytest
import test_keys_graph
import test_keys_training

from clagent.config.training import Config
from clagent.continual.base import METHODS

ROOT = Path(__file__).resolve().parents[1]

# The keys that are in neither table of effects: for each file, the tests or notebook lines that see them.
SEEN_IN = {
    "tests/test_keys_services.py": {
        "test_device": "system.device",
        "test_dtype": "system.dtype",
        "test_gradient_checkpointing": "system.gradient_checkpointing",
        "test_onednn": "system.onednn",
        "test_threads": "system.threads",
        "test_visible_devices": "system.CUDA_VISIBLE_DEVICES",
        "test_runs_and_figures_folders": "system.runs_dir system.figures_dir",
        "test_wandb_project": "trainer.project_name",
        "test_half_life": "graph.half_life",
        "test_mem0_context": "mem0.context",
        "test_mem0_max_writes": "mem0.max_writes",
        "test_a_vector_store_of_ones_own_is_shared_on_request": "mem0.config mem0.across_runs",
        "test_embedders": "mem0.embedder kg.embedder",
        "test_search_key_header": "tools.search_key_header",
        "test_tools_read_the_files_that_are_named": "tools.documents tools.graph tools.files",
        "test_a_page_is_opened_in_the_browser_that_is_named": "tools.browser kg.pages",
        "test_benchmark_split_and_limit": "benchmark.split benchmark.limit",
        "test_benchmark_max_turns": "benchmark.max_turns",
        "test_benchmark_concurrency": "benchmark.concurrency",
        "test_the_judge_has_a_server_of_its_own": "benchmark.judge_model benchmark.judge_url",
        "test_importance_cap": "actor_rollout_ref.actor.importance_cap",
        "test_vllm_is_started_with": "vllm.gpu_memory_utilization vllm.enforce_eager vllm.max_lora_rank",
        "test_vllm_adapter_dir": "vllm.adapter_dir",
        "test_ray_address": "ray.address",
        "test_ray_timeout": "ray.timeout",
    },
    "tests/test_keys_graph.py": {
        "test_a_reward_weight_scales_its_part": "kg.reward.correctness kg.reward.semantic kg.reward.tool_success "
        "kg.reward.knowledge_gain kg.reward.progress kg.reward.step_cost",
        "test_a_models_query_keeps_to_its_rows": "kg.sparql_rows",
        "test_a_models_query_keeps_to_its_seconds": "kg.sparql_seconds",
    },
    "tests/test_benchmarks.py": {
        "test_gaia_counts_errors_apart_and_a_resume_tries_only_those": "benchmark.name benchmark.path",
        "test_levels_a_missing_column_and_the_hub": "benchmark.levels",
        "test_xbench_repeats_and_keeps_text_on_request": "benchmark.repeats benchmark.keep_text",
        "test_a_failing_search_api_and_one_bad_question_are_errors": "benchmark.tools",
        "test_a_registered_agent_answers_with_a_trained_checkpoint": "benchmark.agent benchmark.checkpoint",
    },
    "tests/test_graph.py": {
        "test_it_learns_a_users_graph_and_api_from_answers_alone": "kg.apis",
        "test_a_graph_walk_adapter_is_the_query_stage": "kg.query_stage kg.model",
    },
    "tests/test_hosted.py": {
        "test_replay_shows_won_episodes_to_a_hosted_model": "sampler endpoint.url",
        "test_requests_are_concurrent_and_bounded": "endpoint.concurrency",
        "test_a_failing_server_stops_the_run_and_it_resumes": "endpoint.timeout endpoint.retries",
    },
    "tests/test_reuse.py": {
        "test_resume_checkpoint_ends_as_the_unbroken_run_did_and_leaves_it_alone": (
            "continual_learning.resume_checkpoint"
        )
    },
    "tests/test_extend.py": {"test_a_run_starts_from_a_peft_adapter_and_outlives_it": "warm_start.adapter_path"},
    "tests/test_online.py": {
        "test_success_threshold": "online.success_threshold",
        "test_epochs_and_replay_share": "online.epochs online.replay_share",
        "test_wrong_corrections_stay_out_of_the_weights": "online.tolerance",
        "test_action_names": "episodic.action_names",
    },
    "tests/test_run.py": {"test_the_run_folder_keeps_the_contract": "plugins"},
    "tests/test_tools.py": {
        "test_a_page_is_read_through_a_redirect": "tools.page_chars",
        "test_a_bad_page_names_its_cause": "tools.max_bytes tools.timeout",
        "test_a_redirect_may_not_leave_the_allowed_domains": "tools.allowed_domains",
        "test_a_name_with_any_private_address_is_refused_before_connecting": "tools.allow_private",
        "test_a_query_stays_text_and_the_key_stays_with_its_server": "tools.search_url",
    },
    "tests/test_tracking.py": {"test_tensorboard_has_each_row_once": "trainer.logger"},
    "tests/test_trust.py": {"test_it_is_executed_once_it_is_trusted": "trust"},
    "tests/test_vllm.py": {"test_a_strands_agent_learns_from_the_gateways_traces": "endpoint.gateway"},
    "tests/test_workers.py": {
        "test_sampling_from_the_sharded_model_gives_the_same_replies": "ray.shard_sampling",
        "test_a_killed_worker_or_ctrl_c_stops_the_run_and_another_back_end_resumes_it": "learner",
    },
    "nbs/memory/mem0.ipynb": {
        'test_eq(recalled(other, "A wide river."), [])': "mem0.user_id",
        "with opened(None, infer=True)": "mem0.infer",
        "with opened(folder, capacity=2)": "mem0.capacity",
    },
    "nbs/memory/replay.ipynb": {
        'example(filled(embedder=None), "loft")': "experience_replay.embedder",
        'example_selection="recent", refresh=False': "experience_replay.refresh",
    },
    "nbs/memory/graph.ipynb": {'Config(graph={"embedder": None})': "graph.embedder"},
    "tests/test_memories.py": {
        "test_a_key_of_the_episodic_memory": "episodic.neighbours episodic.strength episodic.gamma episodic.embedder",
        "test_documents_are_found_by_meaning_on_request": "tools.embedder",
    },
    "nbs/memory/mem0_store.ipynb": {'test_eq(store.search("When do we drink?"), ["Tea is at four."])': "mem0.top_k"},
    "nbs/backends/ray/cluster.ipynb": {
        'ray={"device": "cuda"}), node, node), (4, "GPU"))': "ray.device",
        'contains="needs 8 free GPUs, and Ray has 4"': "ray.workers",
    },
}


def all_keys():
    """Those of the manual's reference. A method's own are `method:key`."""
    rows = runpy.run_path(str(ROOT / "scripts" / "key_reference.py"))["rows"]
    built_in = [name for name in METHODS.names() if METHODS[name].__module__.startswith("clagent.")]
    schemas = {"": Config} | {f"{name}:": METHODS[name].schema for name in built_in if METHODS[name].schema}
    return [row.split("`")[1] for prefix, schema in schemas.items() for row in rows(schema, prefix)]


def test_every_key_has_one_entry_and_every_entry_a_key():
    elsewhere = [key for places in SEEN_IN.values() for keys in places.values() for key in keys.split()]
    keys, entries = Counter(all_keys()), Counter([*test_keys_training.EFFECTS, *test_keys_graph.EFFECTS, *elsewhere])
    assert not keys - entries, "No test is known to see these keys."
    assert not entries - keys, "These are no keys, or are listed twice."


@pytest.mark.parametrize("file", SEEN_IN)
def test_what_is_pointed_to_exists(file):
    text, form = (ROOT / file).read_text("utf-8"), "def {}("
    if file.endswith(".ipynb"):
        cells = ("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
        text, form = "\n".join(cell for cell in cells if "#| export" not in cell and "#| eval: false" not in cell), "{}"
    assert not [place for place in SEEN_IN[file] if form.format(place) not in text]
