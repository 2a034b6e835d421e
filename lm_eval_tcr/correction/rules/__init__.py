"""One file for each rule. The file's name, with `-` for `_`, is its value of `combine`."""

import importlib
import pkgutil
from functools import cache

from lm_eval_tcr.correction.rule import Rule


@cache
def rules() -> dict[str, type[Rule]]:
    by_name = {}
    for file in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{file.name}")
        for item in vars(module).values():
            is_rule = isinstance(item, type) and issubclass(item, Rule)
            if is_rule and item.__module__ == module.__name__:
                by_name[file.name.replace("_", "-")] = item
    return by_name
