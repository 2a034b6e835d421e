"""Describes what docs/python.md calls public, and lists what a later version breaks of it."""

import dataclasses
import dis
import hashlib
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path
from unittest import mock

import typer

import lm_eval_tcr
from lm_eval_tcr.problems import SPLITS, families
from lm_eval_tcr.problems.prompts import plain_prompt
from tests.released.public import model_class, task_manager, tcr

PACKAGES = ("", ".problems", ".alignment", ".testing")
SHOWN_IN_DOCS = (".problems.prompts:plain_prompt", ".alignment.answers:read_answer")
# Users are handed these, and could not build one from public names.
NEVER_CONSTRUCTED = ("DecodingStep",)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
HOPS = 4


def describe():
    surface = {
        "names": _names(),
        "entry_points": _entry_points(),
        "commands": _commands(),
        "tcr-hf": signature(model_class()),
        "tasks": _tasks(),
        "families": {name: _family(family) for name, family in families().items()},
    }
    return json.loads(json.dumps(surface))


def _names():
    paths = [f"lm_eval_tcr{path}" for path in SHOWN_IN_DOCS]
    for package in PACKAGES:
        module = importlib.import_module(f"lm_eval_tcr{package}")
        paths += [f"{module.__name__}:{name}" for name in module.__all__]
    return {path: describe_object(pkgutil.resolve_name(path)) for path in sorted(paths)}


def describe_object(thing):
    if inspect.isclass(thing):
        return _class(thing)
    if inspect.isroutine(thing):
        return {"signature": signature(thing)}
    if isinstance(thing, tuple | list):
        return {"items": [getattr(item, "__name__", item) for item in thing]}
    return {}


def _class(cls):
    bases = [base for base in cls.__mro__ if base.__module__ == "builtins"]
    names = set(dir(cls)).difference(*map(dir, bases))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for _, method in inspect.getmembers(cls, inspect.isfunction):
        code = dis.get_instructions(method)
        names |= {step.argval for step in code if step.opname == "STORE_ATTR"}
    members = {}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(cls, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        members[name] = {"signature": signature(member)} if is_method else {}
    about = {"bases": [base.__name__ for base in bases], "members": members}
    is_protocol = getattr(cls, "_is_protocol", False)
    if not (issubclass(cls, Exception) or is_protocol or cls.__name__ in NEVER_CONSTRUCTED):
        about["signature"] = signature(cls)
    return about


def signature(function):
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = parameter.kind.name
        name = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(kind, parameter.name)
        about = {"required": parameter.default is parameter.empty and name == parameter.name}
        if kind in POSITIONAL:
            about["position"] = position
        if kind == "POSITIONAL_ONLY":
            name = f"#{position}"
        if parameter.default is not parameter.empty:
            about["default"] = re.sub(" at 0x[0-9a-f]+", "", repr(parameter.default))
        parameters[name] = about
    return parameters


def _entry_points():
    project = (Path(lm_eval_tcr.__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    found = re.findall(r'\[project\.(.+)\]\n([\w-]+) = "([\w.]+:\w+)"', project)
    return [f"{group} {name}" for group, name, to in found if callable(pkgutil.resolve_name(to))]


def _commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        tcr()
    commands = typer.main.get_command(call.call_args.args[0]).commands
    return {name: {"signature": command_line(command)} for name, command in commands.items()}


def command_line(command):
    """Each argument by its position, and each flag under every spelling."""
    parameters, position = {}, 0
    for parameter in command.params:
        about = {"required": parameter.required}
        if not parameter.required:
            about["default"] = None if parameter.default is None else str(parameter.default)
        if parameter.multiple or parameter.nargs == -1:
            about["many"] = True
        if parameter.param_type_name == "argument":
            parameters[f"#{position}"] = about
            position += 1
        else:
            parameters |= dict.fromkeys(parameter.opts, about | {"switch": parameter.is_flag})
            parameters |= dict.fromkeys(parameter.secondary_opts, about | {"switch": "off"})
    return parameters


def _tasks():
    manager = task_manager()
    tags = {tag: sorted(manager.task_index[tag].tags) for tag in manager.all_tags}
    metrics = {name: _metrics(_task(name)) for name in families()}
    return {"names": manager.all_subtasks, "tags": tags, "metrics": metrics}


def _task(family):
    name = f"{family}_{HOPS}"
    return task_manager(num_problems=1).load([name])["tasks"][name]


def _metrics(task):
    return {name: {"higher_is_better": better} for name, better in task.higher_is_better().items()}


def _family(family):
    task = _task(family.name)
    doc, shots = task.eval_docs[0], task.config.num_fewshot
    chat = {"apply_chat_template": True, "chat_template": lambda messages, **_: messages}
    listed = sorted({*family.hop_counts, family.paper_hops or HOPS})
    return {
        "version": family.version,
        "first": {split: family.problems(HOPS, 1, split)[0].row() for split in SPLITS},
        "first five": {
            f"{hops}/{split}": _sha([problem.row() for problem in family.problems(hops, 5, split)])
            for hops in listed
            for split in SPLITS
        },
        "prompt": task.fewshot_context(doc, shots),
        "plain_prompt": _sha(plain_prompt(family.demonstrations(), doc["question"])),
        "chat": _sha(task.fewshot_context(doc, shots, fewshot_as_multiturn=True, **chat)),
        "chat in one turn": _sha(task.fewshot_context(doc, shots, **chat)),
    }


def _sha(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def breaks(released, current, path=""):
    """Additions are no break, and nor is a change to a family that has raised its version."""
    if isinstance(released, list) and isinstance(current, list):
        return [f"{path}: {item!r} is gone" for item in released if item not in current]
    if not (isinstance(released, dict) and isinstance(current, dict)):
        allowed = released == current or (path.endswith("/required") and not current)
        return [] if allowed else [f"{path}: {released!r} became {current!r}"]
    if released.get("version") != current.get("version") and path.startswith("/families/"):
        return []
    found = []
    for key, value in released.items():
        if key in current:
            found += breaks(value, current[key], f"{path}/{key}")
        else:
            found.append(f"{path}/{key} is gone")
    if path.endswith(("/signature", "/tcr-hf")):
        added = [key for key in current if key not in released and current[key]["required"]]
        found += [f"{path}/{key} is new and required" for key in added]
    return found
