"""One round of decoding: feed, propose, consult the gated models, and settle."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from lm_eval_tcr.decoding import dola
from lm_eval_tcr.decoding.records import Trigger
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.decoding.scores import Scores, Site
from lm_eval_tcr.decoding.steps import Corrector, DecodingStep, Detector, StepBatch, Vote
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.caches import Context
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.runtime.runner import Query, Runner


@dataclass(frozen=True)
class Policy:
    """All that decides the text. A mode is one choice of these parts."""

    sampling: Sampling
    seed: int
    select_heads: Callable[[DecodingStep], tuple[Head, ...]]
    detector: Detector | None = None
    corrector: Corrector | None = None
    processed_entropy: bool = False
    dola_layers: tuple[int, ...] = ()


@dataclass(eq=False)
class Lane:
    """A row in the batch, with its caches and this round's draft."""

    row: Row
    context: Context
    draft: list[int]


@dataclass
class _Alarm:
    lane: Lane
    step: DecodingStep
    site: Site
    gates: list[Gate]

    @property
    def position(self) -> int:
        return len(self.lane.row.request.tokens) + self.step.position - 1


class Round:
    """Advances each lane by one token, and by as much of its draft as proves right."""

    def __init__(self, runner: Runner, policy: Policy) -> None:
        self._runner, self._policy = runner, policy

    def play(self, lanes: list[Lane]) -> None:
        """A round that fails leaves every row as it was."""
        starts = [len(lane.row.tokens) for lane in lanes]
        try:
            batch, sites = self._feed(lanes)
            alarms, index = [], 0
            for lane in lanes:
                alarms += self._propose(lane, batch, sites, index)
                index += len(lane.draft) + 1
            overruled = set()
            for alarm, votes in zip(alarms, self._consult(alarms), strict=True):
                if alarm.lane not in overruled and self._settle(alarm, votes):
                    overruled.add(alarm.lane)
        except BaseException:
            for lane, start in zip(lanes, starts, strict=True):
                lane.row.rewind(start)
            raise

    def _feed(self, lanes: list[Lane]) -> tuple[StepBatch, list[Site]]:
        policy, backbone = self._policy, self._runner.backbone
        queries, sites = [], []
        for lane in lanes:
            tokens = lane.row.all_tokens
            lane.context.rewrite(tokens + lane.draft)
            positions = list(range(len(tokens) - 1, len(lane.context.tokens)))
            queries.append(Query(lane.context, None, positions))
            sites += [self._site(lane, position) for position in positions]
        with self._runner.computing():
            states = self._runner.read(queries, policy.dola_layers)
            logits = backbone.logits(states[:, -1])

        def unembed(hidden: torch.Tensor) -> torch.Tensor:
            with self._runner.computing():
                return backbone.unembed(hidden)

        contrast = partial(dola.contrast, states[:, :-1], unembed) if policy.dola_layers else None
        scores = Scores(logits, sites, policy.sampling, contrast)
        return StepBatch(
            scores, states[:, -1], policy.processed_entropy, policy.select_heads
        ), sites

    def _site(self, lane: Lane, position: int) -> Site:
        row, tokens, allowed = lane.row, lane.context.tokens, None
        if row.token_guide and (place := row.marks[-1].place):
            allowed = row.token_guide.mask(place, row.eos_token_ids, self._runner.backbone.device)
        key = (self._policy.seed, row.request.key, position)
        return Site(lambda: set(tokens[: position + 1]), allowed, key)

    def _propose(self, lane: Lane, batch: StepBatch, sites: list[Site], first: int) -> list[_Alarm]:
        """Writes the proposed tokens as if every vote will confirm them, as most do."""
        alarms = []
        for index, guess in enumerate([*lane.draft, None], start=first):
            step = DecodingStep(lane.row, batch, index)
            proposed = step.proposed
            if (gates := self._gates_if_triggered(lane.row, step)) is not None:
                alarms.append(_Alarm(lane, step, sites[index], gates))
            lane.row.push(proposed)
            if proposed != guess or lane.row.finished:
                break
        return alarms

    def _gates_if_triggered(self, row: Row, step: DecodingStep) -> list[Gate] | None:
        """The mark remembers, so that a round repeated for lack of memory asks no part twice."""
        detector, corrector = self._policy.detector, self._policy.corrector
        if detector is None or corrector is None:
            return None
        answers = row.marks[step.position].readings
        if Round not in answers:
            answers[Round] = _checked_gates(corrector.gates(step)) if detector.fires(step) else None
        return answers[Round]

    def _consult(self, alarms: list[_Alarm]) -> list[list[Vote]]:
        """Runs every gate of every row in one batch, each caught up once to its last trigger."""
        asked: dict[tuple[Lane, Gate], dict[int, Site]] = {}
        for alarm in alarms:
            for gate in alarm.gates:
                asked.setdefault((alarm.lane, gate), {})[alarm.position] = alarm.site
        if not asked:
            return [[] for _ in alarms]
        queries = [Query(lane.context, gate, list(sites)) for (lane, gate), sites in asked.items()]
        with self._runner.computing():
            logits = self._runner.backbone.logits(self._runner.read(queries)[:, -1])
        sites = [site for by_position in asked.values() for site in by_position.values()]
        tokens = Scores(logits, sites, self._policy.sampling).likeliest
        keys = [(*key, position) for key, by_position in asked.items() for position in by_position]
        votes = {key: Vote(key[1], logits[i], tokens[i]) for i, key in enumerate(keys)}
        return [[votes[a.lane, gate, a.position] for gate in a.gates] for a in alarms]

    def _settle(self, alarm: _Alarm, votes: list[Vote]) -> bool:
        """Records the trigger, and says whether the proposed token was replaced."""
        row, step, corrector = alarm.lane.row, alarm.step, self._policy.corrector
        assert corrector is not None
        chosen = _checked_token(corrector.choose(step, votes), len(step.logits))
        text = row.vocabulary.text
        trigger = Trigger(
            position=step.position,
            offset=row.marks[step.position].length,
            entropy=step.entropy,
            heads=[str(vote.gate) for vote in votes],
            votes=[text(vote.token) for vote in votes],
            before=text(step.proposed),
            after=text(chosen),
            vote_ids=[vote.token for vote in votes],
            before_id=step.proposed,
            after_id=chosen,
        )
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
