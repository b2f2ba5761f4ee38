"""Real chat templates, as TRL ships them, and a model with a vision tower."""

from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from clagent.config.training import Config, Lora
from clagent.envs.task import Task
from clagent.eval.perplexity import _passages
from clagent.policy import adapters
from clagent.policy.chat import Chat
from clagent.policy.model import Policy
from clagent.policy.testing import tiny_model, tiny_tokenizer
from clagent.rl.demonstrations import Demonstration
from clagent.rl.learner import LocalLearner
from clagent.rl.player import ModelPlayer
from clagent.rl.rollout import rollout
from clagent.rl.sft import Teacher
from clagent.runs.checkpoint import load_checkpoint, save_checkpoint

THINKING = """qwen3 qwen3_5_think qwen3_5_nothink qwen3_thinking_2507 deepseek_r1_distill deepseek_r1_distill_v2
    glm4moe glm4_7 nemotron_3_nano olmo3_think smollm2"""


def chat_with(name):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    )
    return Chat(tokenizer)


def second_turn(name, free, **settings):
    """The prompt and the reply of a second turn, from the first observation on."""
    chat, task = chat_with(name), Task("SearchQA" if free else "MiniFrozenLake")
    player = ModelPlayer(None, chat, Config(**settings), free, 1.0)
    stored = "" if settings.get("memory") == "mem1" else "THOUGHT"  # a stored thought would be MEM1's state
    with mock.patch.object(type(task.make()), "notes", lambda self: "STATE"):
        teacher = Teacher(player, lambda game: Demonstration([["search[x]" if free else "Up"]], stored))
        first, second, *_ = next(e.turns for e in rollout(teacher, task, range(5), 1, 0) if len(e.turns) > 1)
    return chat.decode(second.sample.prompt + second.sample.tokens).partition(first.observation)[2]


@pytest.mark.scale
@pytest.mark.parametrize("name", THINKING.split())
class TestThinkingTemplates:
    def test_mem1_keeps_its_state_and_no_tag_is_doubled(self, name):
        text = second_turn(name, True, memory="mem1")
        assert text.count("<think>STATE</think>") == text.count("<think>") == text.count("</think>") == 2

    def test_a_thought_before_a_choice_is_opened_once(self, name):
        text = second_turn(name, False, memory="full", agent_proxy={"thought_tokens": 20})
        assert text.count("<think>THOUGHT</think>Up") == text.count("<think>") == text.count("</think>") == 2

    @pytest.mark.parametrize("free", [False, True])
    def test_an_action_is_not_written_inside_a_thought(self, name, free):
        text = second_turn(name, free, memory="full", agent_proxy={"enable_think": False})
        assert text.rfind("<think>") <= text.rfind("</think>")


@pytest.mark.scale
@pytest.mark.parametrize(("name", "date"), [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26")])
def test_a_prompt_does_not_depend_on_the_day(name, date):
    chat = chat_with(name)
    assert date in chat.decode(chat.prompt((("user", "Hello."),)))


def test_think_tags_that_are_special_tokens_are_text():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    chat = Chat(tokenizer)
    assert chat.decode(chat.encode("<think>a</think>")) == "<think>a</think>" and len(chat.encode("</think>")) == 1


def test_general_text_begins_as_the_tokenizer_begins_a_text():
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<|start|>"
    policy, text = Policy(tiny_model(), tokenizer, Lora(rank=1)), "word " * 100
    assert tokenizer.bos_token_id not in next(_passages(policy, text, 200))
    tokenizer.add_bos_token = True
    passages = list(_passages(policy, text, 200))
    assert [passage[0] for passage in passages] == [tokenizer.bos_token_id] * 2
    assert [token for passage in passages for token in passage[1:]] == list(policy.chat.encode(text)[:200])


@pytest.mark.filterwarnings("ignore:.*plain batches")
def test_a_vision_tower_gets_no_adapters_and_a_checkpoint_that_has_them_opens(tmp_path):
    def learner():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        text = sizes | {"vocab_size": 400, "num_key_value_heads": 1, "head_dim": 8}
        config = Gemma3Config(
            text_config=text, vision_config=sizes | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
        )
        return LocalLearner(Policy(Gemma3ForConditionalGeneration(config), tiny_tokenizer(), Lora(rank=1)), Config())

    def every_linear_layer(model):
        return [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]

    nothing = mock.Mock(state_dict=dict, get_cl_loss_config=dict)
    with mock.patch.object(adapters, "decoder_layers", every_linear_layer):
        old = learner()
    old.optimiser.step()
    save_checkpoint(tmp_path / "old", old, {"method": nothing}, {"step": 1})
    new = learner()
    load_checkpoint(tmp_path / "old", new, {"method": nothing})
    weights, before = new.policy.adapters.weights(), old.policy.adapters.weights()
    assert {key for key in before if "vision" not in key} == weights.keys() != before.keys()
    torch.testing.assert_close(weights, {key: before[key] for key in weights})
