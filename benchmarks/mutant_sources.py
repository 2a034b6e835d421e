"""Each of a family's three files with one small change."""

import ast
import random
import re
from collections.abc import Iterator
from itertools import combinations

import yaml
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.operators.provider import OperatorProvider

Mutation = tuple[str, str]  # the operator's name, and the changed source

# A change to these gives other problems, or a wrong oracle, and no wrong solution.
_NOT_SOLVER = ("sample", "oracle", "step_oracle")
_STEP_MACRO = re.compile(r"macro (?!question\()\w+\(.*?%}(.*?){%-? endmacro", re.S)
_PRINTED = re.compile(r"{{ (?!n }})\w+(?:\|[^}]*)? }}")
_SIGN_OR_NUMBER = re.compile(r"(?<= )[-+*](?= )|\b\d+\b")


def _cosmic_ray(source: str) -> Iterator[Mutation]:
    provider, nodes = OperatorProvider(), list(ast_nodes(get_ast(source)))
    for name in (name for name in sorted(provider) if not provider[name].arguments()):
        operator = provider[name]()
        places = [place for node in nodes for place in operator.mutation_positions(node)]
        for occurrence in range(len(places)):
            yield name, mutate_code(source, operator, occurrence)


def _slips(source: str, rng: random.Random) -> Iterator[Mutation]:
    """Two that Cosmic Ray lacks: a lost assignment, and one variable in place of another."""
    nodes = list(ast.walk(ast.parse(source)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    lines = source.encode().splitlines(keepends=True)

    def replaced(node: ast.stmt | ast.expr, text: str) -> str:
        start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
        end = sum(map(len, lines[: (node.end_lineno or 1) - 1])) + (node.end_col_offset or 0)
        return source.encode()[:start].decode() + text + source.encode()[end:].decode()

    for node in nodes:
        if isinstance(node, ast.Assign | ast.AugAssign):
            yield "LoseAssignment", replaced(node, "pass")
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in local:
            for other in rng.sample(sorted(local - {node.id}), min(2, len(local) - 1)):
                yield "OtherVariable", replaced(node, other)


def of_solver(source: str, rng: random.Random) -> Iterator[Mutation]:
    for function in ast.parse(source).body:
        if isinstance(function, ast.FunctionDef) and function.name not in _NOT_SOLVER:
            text = ast.get_source_segment(source, function) or ""
            for name, mutated in (*_cosmic_ray(text), *_slips(text, rng)):
                yield name, source.replace(text, mutated)


def of_template(source: str, rng: random.Random) -> Iterator[Mutation]:
    def replaced(found: re.Match[str], text: str, within: str = source) -> str:
        return within[: found.start()] + text + within[found.end() :]

    for macro in _STEP_MACRO.finditer(source):
        slots = list(_PRINTED.finditer(source, *macro.span(1)))
        for index, slot in enumerate(slots):
            yield "LoseSlot", replaced(slot, "")
            if others := sorted({other[0] for other in slots} - {slot[0]}):
                yield "OtherSlot", replaced(slot, rng.choice(others))
            for following in slots[index + 1 : index + 2]:
                yield "SwapSlots", replaced(slot, following[0], replaced(following, slot[0]))
        for found in _SIGN_OR_NUMBER.finditer(source, *macro.span(1)):
            if found[0].isdigit():
                yield "OtherNumber", replaced(found, str(int(found[0]) + 1))
            else:
                yield "OtherSign", replaced(found, "-" if found[0] == "+" else "+")


def of_taxonomy(source: str, rng: random.Random) -> Iterator[Mutation]:
    for one, other in combinations(range(len(yaml.safe_load(source)["types"])), 2):
        document = yaml.safe_load(source)
        first, second = document["types"][one], document["types"][other]
        first["slots"], second["slots"] = second["slots"], first["slots"]
        yield f"SwapTypes {first['name']} {second['name']}", yaml.safe_dump(document)
