"""What a template alone says about a solution: its forms of step, and their order."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinja2.runtime import Macro

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.slots import INTEGER, Kind

STEP_NUMBER = "n"
OPENING = "opening"
ANSWER = "answer"
# The mixed case shows when a filter such as `upper` has been applied to a mark.
_MARK = re.compile("\ue000aZ(\\w+)\ue001")
_CLOSES_A_LIST = re.compile(r"[*_'\"]*[.\]})\n]")


@dataclass(frozen=True)
class Slot:
    name: str
    kind: Kind
    separator: str = ""  # between the items of a list, or the entries of a mapping
    link: str = ""  # between a key and its value
    is_part: bool = False  # of a list's item or a mapping's entry

    @property
    def parts(self) -> tuple["Slot", ...]:
        """What each item of a list or entry of a mapping is made of."""
        return tuple(Slot(self.name, kind, is_part=True) for kind in self.kind.parts)


@dataclass(frozen=True, eq=False)
class Form:
    """One macro, as fixed text and slots."""

    name: str
    pieces: tuple[str | Slot, ...]

    @property
    def slots(self) -> list[Slot]:
        return [p for p in self.pieces if isinstance(p, Slot) and p.name != STEP_NUMBER]

    @property
    def numbered(self) -> bool:
        return Slot(STEP_NUMBER, INTEGER) in self.pieces


@dataclass(frozen=True, eq=False)
class Stage:
    """One entry of the template's `order`: a step in any of its variants."""

    forms: tuple[Form, ...]
    repeats: bool
    is_hop: bool
    gap: str  # what comes before each of its steps


@dataclass(frozen=True, eq=False)
class Grammar:
    stages: tuple[Stage, ...]
    rewordings: Mapping[str, tuple[Form, ...]]  # read as the named step, but never written

    @property
    def has_opening(self) -> bool:
        return self.stages[0].forms[0].name == OPENING

    @property
    def loop(self) -> int:
        """The first stage that repeats and holds hops, or else the first that repeats."""
        repeating = [index for index, stage in enumerate(self.stages) if stage.repeats]
        return next((index for index in repeating if self.stages[index].is_hop), repeating[0])

    @property
    def forms(self) -> dict[str, Form]:
        return {form.name: form for stage in self.stages for form in stage.forms}

    def slots_of(self, macro: str) -> dict[str, Kind]:
        """The values that a step needs, for its rewordings too."""
        forms = self.forms[macro], *self.rewordings.get(macro, ())
        return {slot.name: slot.kind for form in forms for slot in form.slots}

    def successors(self, stage: int) -> list[int]:
        """The stages whose step may follow one of `stage`; -1 stands for the start."""
        found = [stage] if stage >= 0 and self.stages[stage].repeats else []
        for index in range(stage + 1, len(self.stages)):
            found.append(index)
            if not self.stages[index].repeats:
                break
        return found

    def gap(self, previous: int, stage: int) -> str:
        return self.stages[stage].gap if previous >= 0 else ""


class _Mark:
    """Stands in for a slot's value, and refuses any use but being printed."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __str__(self) -> str:
        return f"\ue000aZ{self._name}\ue001"

    def _refuse(self, *_: object) -> Any:
        raise TcrError(
            f"a step may only print {self._name}; compute it in solve(), "
            "and write a macro for each variant"
        )

    __hash__ = object.__hash__
    __bool__ = __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = __iter__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __int__ = __len__ = _refuse


def _mark_of(name: str, kind: Kind) -> object:
    if kind.name == "mapping":
        return {_Mark(name): _Mark(name) for _ in range(2)}
    return [_Mark(name)] * 2 if kind.item else _Mark(name)


def _read_slot(macro: str, name: str, kind: Kind, rest: list[str]) -> tuple[Slot, list[str]]:
    """`rest` has texts and names by turns. A list or a mapping was printed with two elements."""
    if not kind.item:
        return Slot(name, kind), rest
    marks = 3 if kind.name == "mapping" else 1
    between, names, rest = rest[: 2 * marks : 2], rest[1 : 2 * marks : 2], rest[2 * marks :]
    if names != [name] * marks or not all(map(str.strip, between)) or between[0] != between[-1]:
        way = f'list as {{{{ {name}|join(", ") }}}}'
        if marks > 1:
            way = f'mapping as {{{{ {name}.items()|map("join", ": ")|join(", ") }}}}'
        raise TcrError(f"macro {macro} must print its {way}")
    if kind.parts and not (_CLOSES_A_LIST.match(rest[0]) or rest == [""]):
        raise TcrError(f"macro {macro} must end {name} with a closing bracket or a full stop")
    link, separator = between[:2] if marks > 1 else ("", between[0])
    return Slot(name, kind, separator, link), rest


def _read_form(template: object, name: str, kinds: Mapping[str, Kind]) -> Form:
    macro = getattr(template, name, None)
    if not isinstance(macro, Macro):
        raise TcrError(f"there is no macro {name!r}; define it, or correct the name")
    marks = {slot: _mark_of(slot, kinds.get(slot, INTEGER)) for slot in macro.arguments}
    parts = _MARK.split(str(macro(**marks)).strip())
    if any("\ue000" in text or "\ue001" in text for text in parts[::2]):
        raise TcrError(f"macro {name} puts a filter on a slot; change the value in solve() instead")
    pieces: list[str | Slot] = [parts.pop(0)]
    while parts:
        slot, (text, *parts) = _read_slot(name, parts[0], kinds.get(parts[0], INTEGER), parts[1:])
        if not text and parts:
            raise TcrError(f"macro {name} needs some text between {slot.name} and {parts[0]}")
        pieces += [slot, text]
    if not any(isinstance(p, str) and p.strip() for p in pieces):
        raise TcrError(f"macro {name} needs some fixed text")
    return Form(name, tuple(piece for piece in pieces if piece))


def _names(template: object, variable: str) -> list[str]:
    names = getattr(template, variable, [])
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TcrError(f"{variable} must be a list of macro names")
    return list(names)


def read_grammar(template: object, kinds: Mapping[str, Kind]) -> Grammar:
    """Render each macro of a Jinja module with marks for its slots."""
    order = _names(template, "order")
    repeats = [entry.rstrip().endswith("...") for entry in order]
    if not any(repeats) or repeats[-1]:
        raise TcrError(
            "it needs an order with a step that repeats and then a conclusion, as in "
            '{% set order = ["opening", "add | remove ...", "conclusion"] %}'
        )
    variants = [[name.strip(" .") for name in entry.split("|")] for entry in order]
    names = [name for group in variants for name in group]
    if len(set(names)) < len(names):
        raise TcrError("order names a macro twice; give the second use a name of its own")
    if OPENING in names and (variants[0] != [OPENING] or repeats[0]):
        raise TcrError("opening must stand first in order, alone and once")
    hops = _names(template, "hop_steps") or variants[repeats.index(True)]
    spaced = _names(template, "spaced") + variants[-1]
    rewordings = getattr(template, "rewordings", {})
    if strays := {*hops, *spaced, *rewordings} - set(names):
        raise TcrError(f"{min(strays)!r} is not in order; add it there, or correct the name")
    stages = tuple(
        Stage(
            forms=tuple(_read_form(template, name, kinds) for name in group),
            repeats=repeated,
            is_hop=any(name in hops for name in group),
            gap="\n\n" if any(name in spaced for name in group) else "\n",
        )
        for group, repeated in zip(variants, repeats, strict=True)
    )
    for form in stages[-1].forms:
        if ANSWER not in [slot.name for slot in form.slots]:
            raise TcrError(
                f"macro {form.name} ends the solution, so it must print {{{{ answer }}}}"
            )
    return Grammar(
        stages,
        {
            name: tuple(_read_form(template, other, kinds) for other in others)
            for name, others in rewordings.items()
        },
    )
