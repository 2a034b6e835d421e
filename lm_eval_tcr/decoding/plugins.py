"""Users' own detectors and correctors: loading them, and naming them in results."""

import importlib
import inspect
import os
import sys
from typing import Any

from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.settings import Settings
from lm_eval_tcr.errors import TcrError

_METHODS = {"detector": ("fires",), "corrector": ("gates", "choose")}


def check_parts(settings: Settings) -> None:
    """Finds the classes that are named, so that a mistake shows before a model is loaded."""
    for role in _METHODS:
        given = getattr(settings, role)
        if isinstance(given, str) and (role == "corrector" or given not in ("entropy", "gold")):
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


def part_name(part: Any) -> str:
    return f"{type(part).__module__}:{type(part).__qualname__}"


def part_digest(part: Any) -> str:
    """Changes when the part's source file or its attributes do, which outdates stored answers."""
    try:
        source = inspect.getsource(sys.modules[type(part).__module__])
    except (OSError, TypeError, KeyError):
        # With no source to go by, nothing stored may be taken for this part's work.
        source = os.urandom(16).hex()
    attributes = {
        name: value.tolist() if hasattr(value, "tolist") else value
        for name, value in getattr(part, "__dict__", {}).items()
    }
    return digest(source, attributes)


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
