"""Speculative decoding with no draft model: guesses come from the prompts and the text so far.

A guess is fed along with the last real token, and kept only if decoding would have chosen it
anyway. So drafts change the cost and never the text.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from lm_eval_tcr.decoding.prompt_lookup import LookupIndex, Source, Suffix, is_digits
from lm_eval_tcr.decoding.vocabulary import Vocabulary

SHARED_ORDERS = (4, 1)
LONGEST_DRAFT = 24
# After this many tokens that no source has guessed, even looking for a draft is a waste.
_PATIENCE = 6
_DIGIT = -1
_MOST_ENTRIES = 200_000


class Drafter:
    """Learns how often each kind of guess is right, and drafts only while that pays.

    Costs are counted in tokens fed, and not timed, so that a run is repeatable.
    """

    def __init__(self, vocabulary: Vocabulary, pass_cost: float, row_cost: float) -> None:
        self._vocabulary = vocabulary
        self._pass_cost, self._row_cost = pass_cost, row_cost
        self._shapes: dict[int, int] = {}
        self._shared: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
        self._favourite: dict[tuple[int, ...], int] = {}
        self._hits: dict[Hashable, int] = {}
        self._tries: dict[Hashable, int] = {}
        self._unlearned: list[tuple[LookupIndex, Suffix, int]] = []
        self._cost, self._kept = 2.0, 1.0

    def lookup(self, prompt: tuple[int, ...], question: int) -> LookupIndex:
        return LookupIndex(prompt, question, self._vocabulary)

    def draft(self, lookup: LookupIndex, limit: int) -> list[int]:
        """Goes on while the next guess is expected to save more than the token that it costs."""
        suffix, saving = lookup.suffix, self._cost / self._kept
        draft: list[int] = []
        while len(draft) < min(limit, LONGEST_DRAFT) and lookup.misses < _PATIENCE:
            guesses = [(self._chance(keys), token) for keys, token in self._guesses(lookup, suffix)]
            chance, token = max(guesses, default=(0.0, 0))
            saving *= chance
            if saving <= 1:
                break
            draft.append(token)
            suffix = lookup.after(suffix, token)
        return draft

    def add(self, lookup: LookupIndex, tokens: list[int]) -> None:
        """Extends a text. The slow part is left to `learn`, which can run while a GPU does."""
        for token in tokens:
            self._unlearned.append((lookup, lookup.suffix, token))
            lookup.add(token)

    def learn(self) -> None:
        """Scores every source on written tokens, drafted or not, so drafts can switch back on."""
        hits, tries = self._hits, self._tries
        if len(self._shared) + len(tries) > _MOST_ENTRIES:
            for table in (self._shared, self._favourite, hits, tries):
                table.clear()
        for lookup, suffix, token in self._unlearned:
            lookup.misses += 1
            for keys, guess in self._guesses(lookup, suffix):
                for key in keys:
                    tries[key] = tries.get(key, 0) + 1
                    if guess == token:
                        hits[key], lookup.misses = hits.get(key, 0) + 1, 0
            for order in SHARED_ORDERS:
                gram = tuple(map(self._shape, suffix.recent[-order:]))
                counts = self._shared[gram]
                counts[token] = counts.get(token, 0) + 1
                if counts[token] >= counts[self._favourite.get(gram, token)]:
                    self._favourite[gram] = token
            lookup.index(suffix, token)
        self._unlearned.clear()

    def account(self, rows: int, fed: int, kept: int) -> None:
        """Keeps a moving average of what a written token costs."""
        self._cost = 0.9 * self._cost + self._pass_cost + self._row_cost * rows + fed
        self._kept = 0.9 * self._kept + kept

    def _guesses(self, lookup: LookupIndex, suffix: Suffix) -> Iterator[tuple[list[Hashable], int]]:
        """Each guess, with the situations that it is judged in, from the widest to the closest.

        Much is told by which sources agree on it, and by whether a number is due or has just ended.
        """
        shapes = tuple(map(self._shape, suffix.recent[-SHARED_ORDERS[0] :]))
        sources: dict[int, tuple[Source, ...]] = {}
        for source, token in lookup.guesses(suffix):
            sources[token] = (*sources.get(token, ()), source)
        for order in SHARED_ORDERS:
            if (shared := self._favourite.get(shapes[-order:])) is not None:
                sources[shared] = (*sources.get(shared, ()), ("shared", order))
        number = suffix.next_number.kind, bool(suffix.next_number.expected)
        for token, agreeing in sources.items():
            first, shape = agreeing[0], self._shape(token)
            close = (first, number, shapes[-2:], shape), (agreeing, number, shapes[-3:], shape)
            yield [first, (agreeing, number), *close], token

    def _chance(self, situations: list[Hashable]) -> float:
        chance = 0.5
        for key in situations:
            chance = (self._hits.get(key, 0) + 2 * chance) / (self._tries.get(key, 0) + 2)
        return chance

    def _shape(self, token: int) -> int:
        """Numbers differ from step to step while the text around them repeats."""
        if token not in self._shapes:
            self._shapes[token] = _DIGIT if is_digits(self._vocabulary.text(token)) else token
        return self._shapes[token]
