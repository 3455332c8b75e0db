"""Describes the public names of the package, and the flags of the commands beside it."""

import argparse
import contextlib
import importlib
import inspect
import runpy
import sys
from unittest import mock

MODULES = ["", ".reference", ".layers", ".plot", ".torch", ".transformers", ".jax", ".flash_attn"]


def describe(thing):
    """Return a function's parameters, a class's members, or the kind of anything else."""
    if inspect.isclass(thing):
        names = [name for name in dir(thing) if not name.startswith("_")]
        names += [name for name in ("__init__", "__call__") if name in vars(thing)]
        return {name: describe(getattr(thing, name)) for name in names}
    if not callable(thing):
        return "attribute"
    parameters = inspect.signature(thing).parameters.values()
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f" = {p.default!r}")
        for p in parameters
    ]


def describe_module(name):
    module = importlib.import_module(name)
    return {member: describe(getattr(module, member)) for member in module.__all__}


class _Parsed(Exception):
    pass


def describe_command(root, path):
    """Start a command, and stop it as it parses its arguments. Return their choices, by flag."""
    flags = {}

    def record(parser, *_):
        for action in parser._actions:
            choices = action.choices and [str(choice) for choice in action.choices]
            flags.update(dict.fromkeys(action.option_strings or [action.dest], choices))
        raise _Parsed

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", record),
        mock.patch.object(argparse.ArgumentParser, "parse_args", record),
        mock.patch.object(sys, "path", [str(root), *sys.path]),
        contextlib.suppress(_Parsed),
    ):
        runpy.run_module(path.removesuffix(".py").replace("/", "."), run_name="__main__")
    return flags
