"""A family's error types, and which slot gives which."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.grammar import ANSWER, Grammar
from lm_eval_tcr.problems.sources import SOURCES

LESS_HOPS = "less_hops"
MORE_HOPS = "more_hops"
VARIANT = "variant"


@dataclass(frozen=True)
class ErrorType:
    number: int
    name: str
    description: str

    @property
    def metric(self) -> str:
        return f"err_{self.number}_{self.name}"


@dataclass(frozen=True)
class Taxonomy:
    types: tuple[ErrorType, ...]
    by_slot: Mapping[str, ErrorType | None]  # None for a slot that is never checked
    by_source: Mapping[tuple[str, str], ErrorType] = field(default_factory=dict)  # slot and source

    @cached_property
    def unchecked(self) -> bool:
        return None in self.by_slot.values()

    def type_of(self, macro: str, slot: str, source: str | None = None) -> ErrorType | None:
        """With no `source`, the slot's usual type."""
        usual = self.by_slot.get(f"{macro}.{slot}", self.by_slot.get(slot))
        if usual is None or source is None:
            return usual
        by_source = self.by_source
        return by_source.get((f"{macro}.{slot}", source), by_source.get((slot, source), usual))

    def types_of(self, macro: str, slot: str) -> set[ErrorType]:
        """All that a wrong value there can have."""
        return {kind for source in (None, *SOURCES) if (kind := self.type_of(macro, slot, source))}


def _read_type(entry: object) -> tuple[ErrorType, list[str], list[str]]:
    fields = {"number": int, "name": str, "description": str, "slots": list}
    if not isinstance(entry, dict) or entry.keys() - {"sources"} != fields.keys():
        raise TcrError(f"each type needs just number, name, description and slots: {entry!r:.80}")
    for key, wanted in fields.items():
        if type(entry[key]) is not wanted:
            raise TcrError(f"{key} must be of type {wanted.__name__}, not {entry[key]!r:.60}")
    sources = entry.get("sources", [])
    if not isinstance(sources, list) or not all(source in SOURCES for source in sources):
        raise TcrError(f"sources is {sources!r:.60}; it must list some of {', '.join(SOURCES)}")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", entry["name"]) or entry["number"] < 1:
        raise TcrError(f"type {entry['name']!r} needs a snake_case name and a number from 1")
    if not entry["slots"]:
        raise TcrError(f"type {entry['name']} lists no slots, so it can never be found")
    kind = ErrorType(entry["number"], entry["name"], entry["description"])
    return kind, list(map(str, entry["slots"])), sources


def _by_source(
    entries: list[tuple[ErrorType, list[str], list[str]]],
) -> dict[tuple[str, str], ErrorType]:
    found: dict[tuple[str, str], ErrorType] = {}
    for kind, slots, sources in entries:
        for slot, source in product(slots, sources):
            if slot.rpartition(".")[2] in (LESS_HOPS, MORE_HOPS, VARIANT):
                raise TcrError(f"{slot} is no value, so type {kind.name} can't have sources")
            if found.setdefault((slot, source), kind) != kind:
                raise TcrError(f"two types have the slot {slot} with the source {source}")
    return found


def read_taxonomy(document: object, grammar: Grammar) -> Taxonomy:
    """Check a parsed YAML file against the template: each slot has one usual type."""
    if (
        not isinstance(document, dict)
        or not document.keys() <= {"types", "unchecked"}
        or not isinstance(document.get("types"), list)
        or not isinstance(document.get("unchecked", []), list)
    ):
        raise TcrError("it must hold a list `types`, and may hold a list `unchecked`")
    entries = [_read_type(entry) for entry in document["types"]]
    types = tuple(sorted((kind for kind, *_ in entries), key=lambda kind: kind.number))
    if len({t.number for t in types}) < len(types) or len({t.name for t in types}) < len(types):
        raise TcrError("two types share a number or a name")
    by_slot: dict[str, ErrorType | None] = {}
    usual = [(kind, slots) for kind, slots, sources in entries if not sources]
    for kind, slots in [*usual, (None, document.get("unchecked", []))]:
        for slot in map(str, slots):
            if slot in by_slot:
                raise TcrError(f"{slot} is listed twice; write macro.{slot} to tell uses apart")
            by_slot[slot] = kind

    uses = [(macro, slot) for macro in grammar.forms for slot in grammar.slots_of(macro)]
    for stage in grammar.stages[:-1]:
        if len({form.pieces for form in stage.forms}) > 1:
            uses += [(form.name, VARIANT) for form in stage.forms]
    known = {LESS_HOPS, MORE_HOPS, *(slot for _, slot in uses), *(".".join(use) for use in uses)}
    by_source = _by_source(entries)
    if strays := {*by_slot, *(slot for slot, _ in by_source)} - known:
        raise TcrError(f"the template has no slot {min(strays)}; remove it, or correct the name")
    taxonomy = Taxonomy(types, by_slot, by_source)
    for macro, slot in [*uses, ("", LESS_HOPS), ("", MORE_HOPS)]:
        listed = slot in by_slot or f"{macro}.{slot}" in by_slot
        required = slot in (LESS_HOPS, MORE_HOPS, VARIANT, ANSWER)
        if not listed or (required and taxonomy.type_of(macro, slot) is None):
            raise TcrError(f"no type covers {slot}; add it to the slots of one with no sources")
    return taxonomy
