"""Options that commands share, and those made from a task's dataclass or function."""

import argparse
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from seesay.files import user_path
from seesay.tasks import Flag


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder, or a pretrained model's name or folder")
    add("--tiles", type=int, metavar="N", help="of a picture, for a pretrained model (default: 1)")


def add_decoding_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("writing answers").add_argument
    add("--beams", type=int, default=1, metavar="N", help="for beam search (default: 1, greedy)")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample (default: 0)")
    add("--top-p", type=float, default=1.0, metavar="P", help="for nucleus sampling (default: 1)")
    add("--seed", type=int, metavar="N", help="for whatever is drawn at random")
    add("--max-tokens", type=int, metavar="N", help="of an answer (default: the model's)")


def decoding_options(args: argparse.Namespace) -> dict[str, Any]:
    return {n: getattr(args, n) for n in ("max_tokens", "beams", "temperature", "top_p", "seed")}


def add_options(
    parser: Any, source: Callable[..., object], names: Collection[str] | None = None
) -> None:
    """For all parameters, or those of `names`. One that is not given stays out of the result."""
    groups: dict[str, Any] = {"": parser}
    for name, parameter in inspect.signature(source).parameters.items():
        if names is not None and name not in names:
            continue
        kind, default, flag = parameter.annotation, parameter.default, Flag()
        if get_origin(kind) is Annotated:
            kind, flag = get_args(kind)
        if get_origin(kind) in (Union, UnionType):
            kind = get_args(kind)[0]
        settings = _by_type(kind, flag) | {"help": flag.help}
        if default and isinstance(default, int | float | str):
            settings["help"] += f" (default: {default})"
        if flag.bare:
            settings |= {"nargs": "?", "const": flag.bare}
            settings["help"] += " (%(const)s if it is left out)"
        if not flag.positional:
            name = f"--{name.replace('_', '-')}"
            settings |= {"required": default is parameter.empty, "default": argparse.SUPPRESS}
        if flag.excludes not in groups:
            groups[flag.excludes] = parser.add_mutually_exclusive_group()
        groups[flag.excludes].add_argument(name, **settings)


def _by_type(kind: Any, flag: Flag) -> dict[str, Any]:
    if kind is bool:
        return {"action": "store_true"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) in (tuple, dict):
        action = "extend" if get_origin(kind) is tuple else _Pairs
        return {"nargs": "+", "action": action, "metavar": flag.metavar}
    types: dict[Any, Any] = {int: int, float: float, Path: user_path}
    return {"type": types.get(kind, str), "metavar": flag.metavar}


class _Pairs(argparse.Action):
    def __call__(self, _: Any, args: Any, values: Any, option: str | None = None) -> None:
        if unpaired := [value for value in values if not all(value.partition("="))]:
            raise argparse.ArgumentError(self, f"{unpaired[0]} is not {self.metavar}")
        earlier = getattr(args, self.dest, None) or {}
        setattr(args, self.dest, earlier | dict(value.split("=", 1) for value in values))
