"""What programs are written against. A line of interface.txt may be added, or gain optional arguments, and never go."""

import argparse
import inspect
import subprocess
import sys
import typing
from pathlib import Path

from pydantic import BaseModel

import clagent
from clagent.cli.main import _parser
from clagent.cli.play import describe_envs
from clagent.config.load import presets
from clagent.config.training import Config, CustomEnv
from clagent.continual.base import METHODS
from clagent.continual.policy import MethodPolicy
from clagent.kg.agent import Answer, GraphAgent
from clagent.memory.base import MEMORIES
from clagent.online.agent import OnlineAgent
from clagent.policy.adapters import Adapters
from clagent.tools.registry import TOOLS

PINNED = Path(__file__).with_name("interface.txt")


def signature(function):
    def bare(parameter):
        default = (
            inspect.Parameter.empty
            if parameter.default is parameter.empty
            else ...
            if callable(parameter.default)
            else parameter.default
        )
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([bare(parameter) for parameter in inspect.signature(function).parameters.values()]))


def members(cls, names=None):
    for name in names or [name for name in vars(cls) if name[0] != "_" or name == "__init__"]:
        member = getattr(cls, name)
        yield f"{cls.__name__}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def python():
    for name in clagent.__all__:
        exported = getattr(clagent, name)
        yield f"clagent.{name}{'' if inspect.isclass(exported) else signature(exported)}"
        if inspect.isclass(exported) and not issubclass(exported, BaseModel):
            yield from members(exported)
    yield from members(
        MethodPolicy, ["as_sample", "decode", "distributions", "features", "generate", "layer_inputs", "score"]
    )
    changing = "add add_parameter assign learn_scale merge remove set_trainable"
    yield from members(Adapters, f"{changing} matrices names trainable weights".split())
    yield from members(GraphAgent, ["ask", "forget", "close"])
    yield from members(Answer, ["plot"])
    yield from members(OnlineAgent, [name for name in vars(OnlineAgent) if name[0] != "_"])
    yield from (f"Answer.{name}" for name in ("values", "queries", "triples") if name in Answer.__annotations__)


def commands(parser, words="clagent"):
    yield " ".join(
        [
            words,
            *(
                argument.dest.upper()
                for argument in parser._actions
                if not argument.option_strings and not argument.choices
            ),
        ]
    )
    for action in parser._actions:
        yield from (f"{words} {flag}" for flag in action.option_strings if flag not in ("-h", "--help"))
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from commands(subparser, f"{words} {name}")


def keys(schema, prefix=""):
    for name, field in schema.model_fields.items():
        if inspect.isclass(kind := field.annotation) and issubclass(kind, BaseModel):
            yield from keys(kind, f"{prefix}{name}.")
        else:
            values = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
            yield f"key {prefix}{name}" + f" = {' | '.join(values)}" * bool(values)


def registered():
    yield from (f"preset {name}" for name in presets())
    yield from (f"memory {name}" for name in [*MEMORIES.names(), "replay+graph"] if MEMORIES[name])
    yield from (f"tool {name}" for name in TOOLS.names())
    for name in METHODS.names():
        yield " ".join(["method", name, *(METHODS[name].schema.model_fields if METHODS[name].schema else ())])
    yield from (f"env {row['tag']} {row['settings']}" for row in describe_envs())


def interface():
    lines = [*python(), *commands(_parser()), *keys(Config), *keys(CustomEnv, "custom_envs.TAG."), *registered()]
    return "".join(f"{line}\n" for line in sorted(lines))


def test_the_public_interface_is_the_pinned_one():
    # In a new process, where no other test has registered anything.
    now = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=True).stdout
    assert now.splitlines() == PINNED.read_text().splitlines(), "For an addition: python tests/test_interface.py"


if __name__ == "__main__":
    print(interface(), end="")
