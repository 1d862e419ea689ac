"""The public interface as plain data, and the rule for how it may change.

An interface maps each name to its arguments, spelt as in Python: "x", "topk=8", "*" before those that go by name alone.
"""

import argparse
import importlib
import inspect
import runpy
import sys
import typing
from pathlib import Path
from unittest import mock

import torch

import ex_kernels


def _arguments(function):
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(str(parameter.replace(annotation=parameter.empty)))
    return words


def _members(name, cls):
    for base in cls.__mro__[1:-1]:
        if base.__module__ == "builtins":
            yield f"{name} is a {base.__name__}", []
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ex_kernels")]
    defined = {member for base in ours for member in vars(base)}
    if defined & {"__init__", "__new__"}:
        yield name, _arguments(cls)
    for member in sorted(defined):
        if not member.startswith("_"):
            value = getattr(cls, member)
            yield (f"{name}.{member}()", _arguments(value)) if callable(value) else (f"{name}.{member}", [])


def of_module(module_name):
    module, found = importlib.import_module(module_name), {}
    for short_name in module.__all__:
        name, value = f"{module_name}.{short_name}", getattr(module, short_name)
        if inspect.isclass(value):
            found.update(_members(name, value))
        elif not callable(value):
            found[name] = []
        elif forms := typing.get_overloads(value):
            found |= {f"{name}, form {i}": _arguments(form) for i, form in enumerate(forms, 1)}
        else:
            found[name] = _arguments(value)
    return found


def of_ops():
    found = {}
    for schema in sorted(torch._C._jit_get_all_schemas(), key=lambda schema: (schema.name, schema.overload_name)):
        if schema.name.startswith("ex::"):
            name, _, rest = str(schema).removeprefix("ex::").replace("SymInt", "int").partition("(")
            arguments, _, returns = rest.rpartition(") -> ")
            found[f"torch.ops.ex.{name} -> {returns}"] = arguments.split(", ")
    return found


def _flags(name, parser):
    """Choices, and the items of a default list such as "all groups", get names of their own so that they can grow."""
    positional, flags = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from _flags(f"{name} {command}", subparser)
        elif not isinstance(action, argparse._HelpAction):
            listed = isinstance(action.default, list)
            count = "" if action.nargs is None else f"[{action.nargs}]"
            required = action.required and action.nargs != "*"
            default = "" if required else "=[...]" if listed else f"={action.default!r}"
            for flag in action.option_strings or [action.dest]:
                (flags if action.option_strings else positional).append(flag + count + default)
                yield from ((f"{name} {flag} takes {choice}", []) for choice in action.choices or ())
                yield from ((f"{name} {flag} includes {item}", []) for item in (action.default if listed else ()))
    yield name, [*positional, "*", *flags]


class _AboutToParse(BaseException):
    pass


def _parser_of(run):
    def stop(parser, *args, **kwargs):
        raise _AboutToParse(parser)

    with mock.patch("argparse.ArgumentParser.parse_args", stop), mock.patch("torch.cuda.is_available", lambda: False):
        try:
            run()
        except _AboutToParse as stopped:
            return stopped.args[0]
    raise AssertionError("the command parsed no arguments")


def of_commands():
    main = Path(ex_kernels.__file__).with_name("__main__.py")
    parser = _parser_of(lambda: runpy.run_path(str(main), run_name="__main__"))
    return dict(_flags("python -m ex_kernels", parser))


def of_scripts(root):
    found = {}
    for path in sorted([*root.glob("examples/*.py"), *root.glob("benchmarks/*.py")]):
        name, text = path.relative_to(root).as_posix(), path.read_text()
        if '"__main__"' in text and "argparse" in text:
            with mock.patch("sys.path", [str(path.parent), *sys.path]):
                found.update(_flags(name, _parser_of(lambda path=path: runpy.run_path(str(path), run_name="__main__"))))
        elif '"__main__"' in text:
            found[name] = []
    return found


def describe(part, root):
    """One part of the interface of the ex_kernels that is imported, whose checkout is `root`."""
    if part == "scripts":
        return of_scripts(root)
    return of_ops() if part == "ops" else of_commands() if part == "commands" else of_module(part)


def _by_position(words):
    return words[: words.index("*")] if "*" in words else words


def _still_serves(old, new):
    in_place = _by_position(new)[: len(_by_position(old))] == _by_position(old)
    kept = set(old) - {"*"} <= set(new)
    return in_place and kept and all("=" in word or word.startswith("*") for word in set(new) - set(old))


def breaks(released, current):
    """What a program written against `released` would trip over."""
    return [
        f"{name} had {old}, but has {current[name]}" if name in current else f"{name} is gone"
        for name, old in released.items()
        if name not in current or not _still_serves(old, current[name])
    ]
