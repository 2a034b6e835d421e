"""One iteration of decoding: a forward pass, proposals, the gated models' votes, and the choice."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from lm_eval_tcr.decoding import dola
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.scores import Scores, TokenChoice
from lm_eval_tcr.decoding.step import DecodingStep, StepBatch, StepSource, Vote, trigger_at
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.caches import Context
from lm_eval_tcr.runtime.gates import Gate
from lm_eval_tcr.runtime.runner import Query, Runner


class RunningRow:
    """A row in the batch, with its KV caches and this iteration's draft."""

    def __init__(self, row: Row, context: Context) -> None:
        self.row, self.context = row, context
        self.draft: list[int] = []
        # The context's tokens again, in the form from which a tensor is made fastest.
        self.history = np.zeros(context.trunk.capacity, dtype=np.int64)
        context.labels = np.zeros_like(self.history)
        # How many of the context's first tokens can no longer change.
        self._settled = 0

    def update_context(self) -> list[int]:
        """Gives it the new tokens and the draft, and returns the positions to decide."""
        row, context, start = self.row, self.context, self._settled
        prompt = row.request.tokens
        tail = [*prompt[start:], *row.tokens[max(0, start - len(prompt)) :], *self.draft]
        context.rewrite(tail, start)
        stop = len(context.tokens)
        self.history[start:stop] = tail
        if context.focus:
            context.labels[start:stop] = row.labels_with(self.draft, start)
        self._settled = stop - len(self.draft)
        return list(range(self._settled - 1, stop))


@dataclass
class _PendingTrigger:
    """A step at which the detector fired, and whose votes are still to come."""

    running: RunningRow
    step: DecodingStep
    choice: TokenChoice
    gates: list[Gate]

    @property
    def position(self) -> int:
        return len(self.running.row.request.tokens) + self.step.position - 1


class Iteration:
    """Advances each row by one token, and by as much of its draft as is accepted.

    `meanwhile` is work for the host, which is done while the device runs the forward pass.
    """

    def __init__(self, runner: Runner, policy: Policy, meanwhile: Callable[[], None]) -> None:
        self._runner, self._policy, self._meanwhile = runner, policy, meanwhile

    def run(self, rows: list[RunningRow]) -> None:
        """An iteration that fails leaves every row as it was."""
        starts = [len(running.row.tokens) for running in rows]
        try:
            batch, choices = self._forward(rows)
            triggers, offset = [], 0
            for running in rows:
                triggers += self._propose(running, batch, choices, offset)
                offset += len(running.draft) + 1
            corrected = set()
            for trigger, votes in zip(triggers, self._votes(triggers), strict=True):
                if trigger.running not in corrected and self._correct(trigger, votes):
                    corrected.add(trigger.running)
        except BaseException:
            for running, start in zip(rows, starts, strict=True):
                running.row.rewind(start)
            raise

    def _forward(self, rows: list[RunningRow]) -> tuple[StepBatch, list[TokenChoice]]:
        policy, backbone = self._policy, self._runner.backbone
        queries = [Query(running.context, None, running.update_context()) for running in rows]
        with self._runner.computing():
            states = self._runner.read(queries, policy.dola_layers)
            logits = backbone.logits(states[:, -1])
        self._meanwhile()
        asked = zip(rows, queries, strict=True)
        choices = [self._choice_at(row, at) for row, query in asked for at in query.positions]

        def unembed(hidden: torch.Tensor) -> torch.Tensor:
            with self._runner.computing():
                return backbone.unembed(hidden)

        contrast = partial(dola.contrast, states[:, :-1], unembed) if policy.dola_layers else None
        scores = Scores(logits, choices, policy.sampling, contrast)
        if policy.detector is not None and backbone.on_accelerator:
            scores.fetch_with_entropy(policy.processed_entropy)
        batch = StepBatch(scores, states[:, -1], policy.processed_entropy, policy.select_heads)
        return batch, choices

    def _choice_at(self, running: RunningRow, position: int) -> TokenChoice:
        row, allowed = running.row, None
        if row.token_guide and (place := row.states[-1].place):
            allowed = row.token_guide.mask(place, row.eos_token_ids, self._runner.backbone.device)
        key = (self._policy.seed, row.request.key, position)
        return TokenChoice(lambda: running.history[: position + 1], allowed, key)

    def _propose(
        self, running: RunningRow, batch: StepBatch, choices: list[TokenChoice], first: int
    ) -> list[_PendingTrigger]:
        """Writes the proposed tokens as if every vote will confirm them, as most do."""
        row, triggers = running.row, []
        for offset, drafted in enumerate([*running.draft, None], start=first):
            step = DecodingStep(StepSource(row, len(row.tokens), batch, offset))
            proposed = step.proposed
            if (gates := self._gates_if_triggered(row, step)) is not None:
                triggers.append(_PendingTrigger(running, step, choices[offset], gates))
            row.push(proposed)
            if proposed != drafted or row.finished:
                break
        return triggers

    def _gates_if_triggered(self, row: Row, step: DecodingStep) -> list[Gate] | None:
        """Remembered, so that an iteration repeated for lack of memory asks no part twice."""
        detector, corrector = self._policy.detector, self._policy.corrector
        if detector is None or corrector is None:
            return None
        memo = row.states[step.position].memo
        if self not in memo:
            memo[self] = _checked_gates(corrector.gates(step)) if detector.fires(step) else None
        return memo[self]

    def _votes(self, triggers: list[_PendingTrigger]) -> list[list[Vote]]:
        """Runs every gate of every row in one batch, each caught up once to its last trigger."""
        asked: dict[tuple[RunningRow, Gate], dict[int, TokenChoice]] = {}
        for trigger in triggers:
            for gate in trigger.gates:
                asked.setdefault((trigger.running, gate), {})[trigger.position] = trigger.choice
        if not asked:
            return [[] for _ in triggers]
        queries = [Query(running.context, gate, list(at)) for (running, gate), at in asked.items()]
        with self._runner.computing():
            logits = self._runner.backbone.logits(self._runner.read(queries)[:, -1])
        choices = [choice for by_position in asked.values() for choice in by_position.values()]
        tokens = Scores(logits, choices, self._policy.sampling).likeliest
        keys = [(*key, position) for key, by_position in asked.items() for position in by_position]
        votes = {key: Vote(key[1], logits[i], tokens[i]) for i, key in enumerate(keys)}
        return [[votes[t.running, gate, t.position] for gate in t.gates] for t in triggers]

    def _correct(self, pending: _PendingTrigger, votes: list[Vote]) -> bool:
        """Records the trigger, and says whether the proposed token was replaced."""
        row, step, corrector = pending.running.row, pending.step, self._policy.corrector
        assert corrector is not None
        chosen = _checked_token(corrector.choose(step, votes), len(step.logits))
        trigger = trigger_at(row, step, votes, chosen)
        if trigger.changed:
            row.rewind(step.position)
            row.push(chosen)
        row.triggers.append(trigger)
        return trigger.changed


def _checked_gates(gates: Sequence[Gate]) -> list[Gate]:
    listed = list(gates) if hasattr(gates, "__iter__") else [None]
    if not all(isinstance(gate, Gate) for gate in listed):
        raise TcrError(f"A corrector's `gates` must return a list of Gate, not {gates!r}.")
    return listed  # type: ignore[return-value]


def _checked_token(token: int, vocabulary_size: int) -> int:
    try:
        if 0 <= operator.index(token) < vocabulary_size:
            return operator.index(token)
    except TypeError:
        pass
    raise TcrError(
        f"A corrector's `choose` must return a token id below {vocabulary_size}, not {token!r}."
    )
