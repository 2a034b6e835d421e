"""The template as a strict automaton over characters, for guided decoding.

It knows the grammar and the hop count, and no value of the question or the solver.
"""

import string
from collections.abc import Hashable, Iterator
from functools import cache
from typing import NamedTuple

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.grammar import STEP_NUMBER, Grammar, Slot
from lm_eval_tcr.problems.slots import MAX_WORDS

_LETTERS = frozenset(string.ascii_letters)
_DIGITS = frozenset(string.digits)
_SYMBOLS = frozenset(string.ascii_letters + string.digits + string.punctuation) - set("'\"`*,:()[]")
_BREAKS = (" ", "joined")
_FAR = 4  # a limit this many items away makes no difference to one token


class _Thread(NamedTuple):
    """One way to read the text so far. Steps that begin alike are followed side by side."""

    form: int
    piece: int
    shape: str  # in fixed text, what is left of it; in a choice, what is typed; else a state
    steps: int  # begun so far in this stage, this one included
    number: int  # the last step number used
    words: int = 0  # before this one, in the open slot
    terms: int = 0  # before this one, in a sum of the hops' results


def _shapes(kind: str, shape: str) -> Iterator[tuple[frozenset[str], str]]:
    """The characters that an open-ended value may take next, and the state that each leads to."""
    if kind in ("integer", "integers"):
        if shape == "":
            yield frozenset("-"), "-"
            yield frozenset("0"), "zero"
        if shape in ("", "-"):
            yield _DIGITS - {"0"}, "value"
        if shape == "value":
            yield _DIGITS, "value"
    elif kind == "symbols":
        yield _SYMBOLS, "value"
    else:
        capital = kind == "name" and shape in ("", " ")
        yield (frozenset(string.ascii_uppercase) if capital else _LETTERS), "value"
        if shape in ("value", "joined"):  # "R2", "B-52"
            yield _DIGITS, "value"
        if shape == "value" and kind != "word":
            yield frozenset(" "), " "
            yield frozenset("-'"), "joined"


class _Form(NamedTuple):
    """A list is spelled out as its separator and one item, after which the text may go back."""

    stage: int
    pieces: list[str | Slot]
    separators: dict[int, int]  # the index of each list's separator, by that of its last piece
    sums: set[int]  # the last pieces of lists that add up the hops' results

    @classmethod
    def of(cls, grammar: Grammar, stage: int, pieces: tuple[str | Slot, ...]) -> "_Form":
        form = cls(stage, [], {}, set())
        follows_hops = not any(later.is_hop for later in grammar.stages[stage:])
        for piece in pieces:
            if isinstance(piece, str) or not piece.separator:
                form.pieces.append(piece)
                continue
            start, (item, *values) = len(form.pieces), piece.parts or (piece,)
            form.pieces.extend([piece.separator, item])
            if values:
                form.pieces.extend([piece.link, *values])
            form.separators[len(form.pieces) - 1] = start
            if follows_hops and piece.separator.strip() == "+":
                form.sums.add(len(form.pieces) - 1)
        return form


class _Machine:
    """Builds the states of one grammar and hop count as they are reached."""

    def __init__(self, grammar: Grammar, hops: int) -> None:
        self.grammar, self.cap = grammar, 2 * hops
        self.states: dict[tuple[frozenset[_Thread], str | None], Guide] = {}
        self.forms = [
            _Form.of(grammar, index, pieces)
            for index, stage in enumerate(grammar.stages)
            for pieces in dict.fromkeys(form.pieces for form in stage.forms)
        ]
        self.start = frozenset(self._next_steps(-1, 0, 0))

    def piece(self, thread: _Thread) -> str | Slot | None:
        """None in the gap before a step, and after the conclusion."""
        pieces = self.forms[thread.form].pieces
        return pieces[thread.piece] if 0 <= thread.piece < len(pieces) else None

    def slot(self, thread: _Thread) -> Slot | None:
        piece = self.piece(thread)
        return piece if isinstance(piece, Slot) and piece.name != STEP_NUMBER else None

    def _next_steps(self, previous: int, steps: int, number: int) -> Iterator[_Thread]:
        stages = self.grammar.stages
        in_hops = previous >= 0 and stages[previous].is_hop
        for stage in self.grammar.successors(previous):
            # The stages that hold the hops share one count.
            count = steps + 1 if stage == previous or (in_hops and stages[stage].is_hop) else 1
            if count <= self.cap or not stages[stage].repeats:
                for form, (owner, *_) in enumerate(self.forms):
                    if owner == stage:
                        gap = self.grammar.gap(previous, stage)
                        thread = _Thread(form, -1, gap, count, number)
                        yield from [thread] if gap else self._enter(thread)
            if stages[stage].is_hop and not any(s.is_hop for s in stages[: previous + 1]):
                return  # there is at least one hop

    def _enter(self, thread: _Thread) -> Iterator[_Thread]:
        """The threads at the start of the next piece, or of a list's next item."""
        form, index = self.forms[thread.form], thread.piece
        if index in form.separators:
            terms = thread.terms + (index in form.sums)
            if terms < self.cap:
                yield from self._at(thread._replace(terms=terms), form.separators[index])
            thread = thread._replace(terms=0)
        yield from self._at(thread, index + 1 + (index + 1 in form.separators.values()))

    def _at(self, thread: _Thread, index: int) -> Iterator[_Thread]:
        thread = thread._replace(piece=index, shape="", words=0)
        piece, stage = self.piece(thread), self.forms[thread.form].stage
        if piece is None and stage < len(self.grammar.stages) - 1:
            yield from self._next_steps(stage, thread.steps, thread.number)
        elif isinstance(piece, str):
            yield thread._replace(shape=piece)
        elif piece is not None and piece.name == STEP_NUMBER:
            yield thread._replace(shape=str(thread.number + 1), number=thread.number + 1)
        else:
            yield thread

    def moves(self, thread: _Thread) -> Iterator[tuple[frozenset[str], list[_Thread], bool]]:
        """Characters, the threads that they lead to, and whether they go into an open slot."""
        slot, shape = self.slot(thread), thread.shape
        if slot is None:
            if shape:
                onward = [thread._replace(shape=shape[1:])] if shape[1:] else self._enter(thread)
                yield frozenset(shape[0]), list(onward), False
        elif slot.kind.choices:
            options = slot.kind.choices
            for typed in {
                o[: len(shape) + 1] for o in options if o.startswith(shape) and o != shape
            }:
                threads = list(self._enter(thread)) if typed in options else []
                if any(o.startswith(typed) and o != typed for o in options):
                    threads.append(thread._replace(shape=typed))
                yield frozenset(typed[-1]), threads, False
        else:
            for chars, state in _shapes(slot.kind.name, shape):
                moved = thread._replace(shape=state, words=thread.words + (state in _BREAKS))
                if state in _BREAKS and moved.words >= MAX_WORDS:
                    continue
                threads = [moved]
                if state in ("value", "zero"):
                    threads += self._enter(thread)
                yield chars, threads, True

    def key(self, thread: _Thread) -> Hashable:
        terms_left = min(self.cap - thread.terms, _FAR) if self.forms[thread.form].sums else 0
        return *thread[:3], min(self.cap - thread.steps, 2), thread.words, terms_left

    def state(self, threads: frozenset[_Thread], open_slot: str | None) -> "Guide":
        if (threads, open_slot) not in self.states:
            guide = object.__new__(Guide)
            guide._settle(self, threads, open_slot)
            self.states[threads, open_slot] = guide
        return self.states[threads, open_slot]


@cache
def _machine(grammar: Grammar, hops: int) -> _Machine:
    return _Machine(grammar, hops)


class Guide:
    """A state of the automaton: `step` reads a character, and `next_chars` are those allowed.

    Equal states are one object, so they hash and compare quickly.
    """

    finished: bool  # the text may end here
    slot: str | None  # the slot that is open, or that the next character may open
    in_open_slot: bool  # the last character went into digits or letters of the model's choosing
    key: Hashable  # equal for states with the same continuations, later step numbers aside

    def __new__(cls, grammar: Grammar, hops: int) -> "Guide":
        if hops < 1:
            raise TcrError(f"guided decoding needs at least 1 hop, not {hops}")
        machine = _machine(grammar, hops)
        return machine.state(machine.start, None)

    def _settle(
        self, machine: _Machine, threads: frozenset[_Thread], open_slot: str | None
    ) -> None:
        self._machine, self._threads = machine, threads
        self._table: dict[str, Guide] | None = None
        self._next_chars: frozenset[str] = frozenset()
        names = [slot.name for thread in sorted(threads) if (slot := machine.slot(thread))]
        self.slot = open_slot or next(iter(names), None)
        self.in_open_slot = open_slot is not None
        self.finished = any(t.piece == len(machine.forms[t.form].pieces) for t in threads)
        self.key = (machine.grammar, self.in_open_slot, frozenset(map(machine.key, threads)))

    def _build(self) -> dict[str, "Guide"]:
        targets: dict[str, set[_Thread]] = {}
        open_slots: dict[str, str] = {}
        for thread in sorted(self._threads):
            slot = self._machine.slot(thread)
            for chars, threads, is_open in self._machine.moves(thread):
                for char in chars:
                    targets.setdefault(char, set()).update(threads)
                    if is_open and slot:
                        open_slots.setdefault(char, slot.name)
        self._next_chars = frozenset(targets)
        self._table = {
            char: self._machine.state(frozenset(threads), open_slots.get(char))
            for char, threads in targets.items()
        }
        return self._table

    def step(self, char: str) -> "Guide | None":
        """The state after one more character, or None if the template doesn't allow it."""
        return (self._table or self._build()).get(char)

    @property
    def next_chars(self) -> frozenset[str]:
        if self._table is None:
            self._build()
        return self._next_chars

    def __deepcopy__(self, memo: object) -> "Guide":
        return self
