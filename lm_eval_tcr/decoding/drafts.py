"""Guesses at the next tokens, made from nothing but the prompts and the text already written.

A guess is fed along with the last real token, and kept only if decoding would have chosen it
anyway. So drafts change the cost and never the text.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator

OWN_ORDERS = (12, 6, 3, 2, 1)
SHARED_ORDERS = (4, 1)
LONGEST_DRAFT = 24
_DIGIT = -1
_MOST_ENTRIES = 200_000

Source = tuple[str, int]


class History:
    """One text, and the token that last followed each of its n-grams."""

    def __init__(self, prompt: tuple[int, ...]) -> None:
        self.tokens: list[int] = []
        self.followers: dict[tuple[int, ...], int] = {}
        for token in prompt:
            self.add(token)

    def add(self, token: int) -> None:
        for order in OWN_ORDERS:
            self.followers[tuple(self.tokens[-order:])] = token
        self.tokens.append(token)


class Drafter:
    """Learns how often each kind of guess is right, and drafts only while that pays.

    Costs are counted in tokens fed, and not timed, so that a run is repeatable.
    """

    def __init__(self, token_text: Callable[[int], str], pass_cost: float, row_cost: float) -> None:
        self._token_text = token_text
        self._pass_cost, self._row_cost = pass_cost, row_cost
        self._shapes: dict[int, int] = {}
        self._shared: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        self._favourite: dict[tuple[int, ...], int] = {}
        self._hits: Counter[Hashable] = Counter()
        self._tries: Counter[Hashable] = Counter()
        self._cost, self._kept = 2.0, 1.0

    def draft(self, history: History, limit: int) -> list[int]:
        """Goes on while the next guess is expected to save more than the token that it costs."""
        recent = history.tokens[-OWN_ORDERS[0] :]
        draft: list[int] = []
        saving = self._cost / self._kept
        while len(draft) < min(limit, LONGEST_DRAFT):
            guesses = [
                (self._chance(source, recent[-1], token), token)
                for source, token in self._guesses(history, recent)
            ]
            chance, token = max(guesses, default=(0.0, 0))
            saving *= chance
            if saving <= 1:
                break
            draft.append(token)
            recent.append(token)
        return draft

    def learn(self, history: History, tokens: list[int]) -> None:
        """Scores every source on written tokens, drafted or not, so drafts can switch back on."""
        if len(self._shared) + len(self._tries) > _MOST_ENTRIES:
            for table in (self._shared, self._favourite, self._hits, self._tries):
                table.clear()
        for token in tokens:
            recent = history.tokens[-OWN_ORDERS[0] :]
            for source, guess in self._guesses(history, recent):
                for key in (source, self._situation(source, recent[-1], guess)):
                    self._tries[key] += 1
                    self._hits[key] += guess == token
            for order in SHARED_ORDERS:
                gram = tuple(map(self._shape, recent[-order:]))
                counts = self._shared[gram]
                counts[token] += 1
                if counts[token] >= counts[self._favourite.get(gram, token)]:
                    self._favourite[gram] = token
            history.add(token)

    def account(self, rows: int, fed: int, kept: int) -> None:
        """Keeps a moving average of what a written token costs."""
        self._cost = 0.9 * self._cost + self._pass_cost + self._row_cost * rows + fed
        self._kept = 0.9 * self._kept + kept

    def _guesses(self, history: History, recent: list[int]) -> Iterator[tuple[Source, int]]:
        for order in OWN_ORDERS:
            if (token := history.followers.get(tuple(recent[-order:]))) is not None:
                yield ("own", order), token
                break
        for order in SHARED_ORDERS:
            gram = tuple(map(self._shape, recent[-order:]))
            if gram in self._favourite:
                yield ("shared", order), self._favourite[gram]

    def _chance(self, source: Source, last: int, guess: int) -> float:
        prior = (self._hits[source] + 1) / (self._tries[source] + 2)
        situation = self._situation(source, last, guess)
        return (self._hits[situation] + prior) / (self._tries[situation] + 1)

    def _situation(self, source: Source, last: int, guess: int) -> Hashable:
        return source, self._shape(last), self._shape(guess)

    def _shape(self, token: int) -> int:
        """Numbers differ from step to step while the text around them repeats."""
        if token not in self._shapes:
            self._shapes[token] = _DIGIT if self._token_text(token).strip().isdigit() else token
        return self._shapes[token]
