"""The runs behind the manual's learning figures: for each experiment, the words after `clagent run`, by folder name."""

Runs = dict[str, list[str]]
CL_AGENT = "experience_replay={buffer_size:20,val_frequency:5,example_selection:random,refresh:false}"
TIMED = ("quickstart_olora_0",)  # it gets the whole machine, and the others one thread each


def _seeded(name: str, *words: str) -> Runs:
    return {f"{name}_{seed}": [*words, f"seed={seed}"] for seed in range(3)}


def _methods(name: str, words: list[str], methods: str) -> Runs:
    each = (_seeded(f"{name}_{method}", *words, f"method={method}") for method in methods.split())
    return {folder: run for runs in each for folder, run in runs.items()}


def experiments() -> dict[str, Runs]:
    critic = [
        "quickstart",
        "tasks=[MiniFrozenLake]",
        "steps_per_task=25",
        "algorithm.adv_estimator=gae",
        "agent_proxy.reward_normalization.method=identity",
        "es_manager.train.group_size=16",
        "actor_rollout_ref.actor.entropy_coeff=0.2",
        "actor_rollout_ref.rollout.state_filter_share=1",
    ]
    quickstart = _methods("quickstart", ["quickstart"], "olora")
    controls = _methods("conflict", ["conflict"], "baseline inclora olora")
    houses = ["conflict_stream", "generated_stream={length:10,conflict:1,recurrence:0}", "steps_per_task=20"]
    return {
        "quickstart": quickstart,
        "critic": {"critic": critic},
        "conflict": controls
        | _methods("conflict", ["conflict"], "isolated rehearsal inflora ewc mix")
        | _methods("conflict", ["conflict", CL_AGENT], "replay")
        | _seeded("conflict_A_alone", "conflict", "tasks=[ConflictA]")
        | _seeded("conflict_B_alone", "conflict", "tasks=[ConflictB]"),
        "conflict_lambda": controls
        | _seeded("conflict_rank16", "conflict", "lora.rank=16", "lora.alpha=64")
        | _seeded("conflict_lambda_low", "conflict", "method=olora", "lambda_ortho=0.005")
        | _seeded("conflict_lambda_high", "conflict", "method=olora", "lambda_ortho=50"),
        "houses": {
            f"houses_{method}_0": [*houses, f"method={method}", "seed=0", "test_freq=0"]
            for method in ("routed", "baseline", "olora", "inflora", "rehearsal")
        },
        "methods": quickstart
        | _methods("quickstart", ["quickstart"], "baseline mix")
        | _methods("quickstart", ["quickstart", CL_AGENT], "replay"),
        "footprint": {
            f"footprint_{n}": ["conflict", "method=olora", f"steps_per_task={{ConflictA:{20 * n},ConflictB:{60 * n}}}"]
            for n in (1, 10)
        },
    }
