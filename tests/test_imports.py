"""What each part of the package may import. docs/architecture.md explains the order."""

import ast
import re
import sys
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lm_eval_tcr"
# Each imports only from those before it.
ORDER = [
    *("errors", "options", "storage", "stats", "survival", "problems", "alignment", "runs"),
    *("runtime", "decoding", "correction", "corrected_model", "analysis", "training"),
    *("serving", "reporting", "harness", "pipelines", "testing", "cli", "__main__"),
]
WITHOUT_TORCH = {*ORDER[: ORDER.index("runtime")], "reporting", "testing"}
NEED_TORCH = {"torch", "transformers", "peft", "accelerate"}


@cache
def imports_of(path):
    """Dotted names, those inside functions included. `from a import b` gives `a.b`."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def imports_by_part():
    """Triples of a part, one of its files, and a name that the file imports, split at its dots."""
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in sorted(imports_of(path)):
            yield part, path.relative_to(ROOT).as_posix(), name.split(".")


def test_every_part_has_its_place_in_the_order():
    assert {part for part, _, _ in imports_by_part()} == set(ORDER)


def test_a_part_imports_only_from_those_before_it():
    backwards = [
        (file, ".".join(name))
        for part, file, name in imports_by_part()
        if name[0] == "lm_eval_tcr" and name[1] not in ORDER[: ORDER.index(part) + 1]
    ]
    assert backwards == []


def test_the_parts_that_need_no_model_do_not_reach_torch():
    reaching = [
        (file, ".".join(name))
        for part, file, name in imports_by_part()
        if part in WITHOUT_TORCH
        and (name[0] in NEED_TORCH or (name[0] == "lm_eval_tcr" and name[1] not in WITHOUT_TORCH))
    ]
    assert reaching == []


def test_only_the_harness_imports_lm_eval():
    assert {part for part, _, name in imports_by_part() if name[0] == "lm_eval"} == {"harness"}


@pytest.mark.parametrize(
    ("folders", "extras"),
    [
        (("lm_eval_tcr", "tasks", "extra_families", "startup", "examples"), ()),
        (("tests",), ("dev",)),
        (("benchmarks",), ("dev", "mutants")),
    ],
)
def test_every_imported_package_is_declared(folders, extras):
    tomllib = pytest.importorskip("tomllib", reason="It came with Python 3.11.")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    requirements = project["dependencies"] + optional
    declared = {normalised(re.match(r"[\w.-]+", line)[0]) for line in requirements}
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    modules = {name.partition(".")[0] for path in paths for name in imports_of(path)}
    modules -= {*sys.stdlib_module_names, "lm_eval_tcr", "tests", "benchmarks", "examples"}
    providers = packages_distributions()
    undeclared = [m for m in modules if declared.isdisjoint(map(normalised, providers.get(m, [m])))]
    assert undeclared == []


def normalised(name):
    return name.lower().replace("-", "_")
