"""Rewrites the table of keys in the manual's configuration page from the schemas."""

import json
import typing
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from clagent.config.training import Config, CustomEnv
from clagent.continual.base import METHODS

PAGE = Path(__file__).parent.parent / "nbs" / "manual" / "configuration.md"
MARK = "<!-- Written by `make export` from here on. -->\n"


def rows(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        kind = field.annotation
        if name == "custom_envs":
            yield from rows(CustomEnv, "custom_envs.<tag>.")
        elif isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from rows(kind, f"{prefix}{name}.")
        else:
            options = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
            values = f" Values: {', '.join(f'`{option}`' for option in options)}." if options else ""
            default = json.dumps(field.get_default(call_default_factory=True)).strip('"').replace("|", r"\|")
            yield f"| `{prefix}{name}` | `{default}` | {field.description}{values} |"


def main() -> None:
    header = ["| Key | Default | Meaning |", "|---|---|---|"]
    lines = ["", *header, *rows(Config)]
    for name in METHODS.names():
        if (schema := METHODS[name].schema) and schema.model_fields:
            lines += ["", f"Under `continual_learning.method`, for `{name}`:", "", *header, *rows(schema)]
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n", "utf-8", newline="\n")


if __name__ == "__main__":
    main()
