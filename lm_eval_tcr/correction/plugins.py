"""Users' own detectors and correctors: loading them, and naming them in results."""

import importlib
import inspect
import os
import sys
from dataclasses import fields
from typing import Any

import numpy
import torch

from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.fingerprint import weights_digest
from lm_eval_tcr.runtime.gates import Gate

BUILT_IN_DETECTORS = ("entropy", "gold")
_PLAIN = bool | int | float | str | bytes | os.PathLike | None
_METHODS = {"detector": ("fires",), "corrector": ("gates", "choose")}


def check_parts(settings: Settings) -> None:
    """Finds the classes that are named, so that a mistake shows before a model is loaded."""
    for role in _METHODS:
        given = getattr(settings, role)
        if isinstance(given, str) and (role == "corrector" or given not in BUILT_IN_DETECTORS):
            _import(role, given)


def load_part(role: str, given: Any) -> Any:
    """An instance, from `"module:Class"`, a class, or an instance."""
    part = _import(role, given) if isinstance(given, str) else given
    if isinstance(part, type):
        try:
            inspect.signature(part).bind()
        except TypeError as error:
            raise TcrError(f"{role}={given} can't be made without arguments: {error}.") from None
        part = part()
    for method in _METHODS[role]:
        if not callable(getattr(part, method, None)):
            raise TcrError(
                f"{role}={part_name(part)} has no `{method}` method; a {role} needs one."
            )
    return part


def user_parts(rule: Rule) -> dict[str, Any]:
    """By role, those that are not built in."""
    parts = {"detector": rule.detector, "corrector": rule.corrector}
    return {role: part for role, part in parts.items() if not isinstance(part, str | None)}


def part_name(part: Any) -> str:
    return f"{type(part).__module__}:{type(part).__qualname__}"


def part_digest(part: Any, skip: tuple[Any, ...] = ()) -> str:
    """Changes with the part's source file or its data, which outdates stored responses."""
    module = sys.modules.get(type(part).__module__)
    try:
        source = inspect.getsource(module or type(part))
    except (OSError, TypeError):
        source = _unique()
    # Constants of the module and the class may have been set at run time.
    constants = [
        (name, value)
        for owner in (module, type(part))
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, _PLAIN) and not name.startswith("__")
    ]
    return digest(source, constants, _contents(part, set(map(id, skip))))


def _contents(value: Any, seen: set[int]) -> Any:
    """Plain values that stand for all that `value` holds. A repr would leave weights out."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if id(value) in seen:
        return "seen"
    seen = seen | {id(value)}
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return digest(value.tolist())
    if isinstance(value, torch.nn.Module):
        return repr(value), weights_digest(value)
    if isinstance(value, dict):
        return [_contents(item, seen) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_contents(item, seen) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_contents(item, seen)) for item in value)
    if type(value) is Gate:
        # Not what it caches once it is used.
        held = {field.name: getattr(value, field.name) for field in fields(value)}
        return part_name(value), _contents(held, seen)
    has_slots = any(vars(kind).get("__slots__") for kind in type(value).__mro__)
    if (
        hasattr(value, "__dict__")
        and not has_slots
        and not callable(value)
        and not inspect.ismodule(value)
    ):
        return part_name(value), _contents(vars(value), seen)
    return _unique()


def _unique() -> str:
    """For what can't be looked into: nothing stored may then pass for this part's work."""
    return os.urandom(16).hex()


def _import(role: str, path: str) -> Any:
    module_name, _, name = path.partition(":")
    if not name or not all(word.isidentifier() for word in module_name.split(".")):
        built_in = "entropy, gold, or " if role == "detector" else ""
        raise TcrError(f"{role}={path!r} is unknown. Give {built_in}your own as module:Class.")
    # A console script, unlike `python -m`, doesn't look in the working directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise TcrError(
            f"{role}={path} can't be imported: {error}. "
            "Put its file in the working directory or on PYTHONPATH."
        ) from None
    if not hasattr(module, name):
        raise TcrError(f"{role}={path} can't be found: {module_name} has no `{name}`.")
    return getattr(module, name)
