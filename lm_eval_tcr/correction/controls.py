"""Correctors that remove no head, and so show what a trigger alone is worth."""

from collections.abc import Sequence

from lm_eval_tcr.decoding.step import DecodingStep, Vote
from lm_eval_tcr.runtime.gates import Gate


class Sham:
    stateless = True
    author = "our control"
    summary = "the intact model's likeliest token is written"

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        return []

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return step.likeliest


class Resample(Sham):
    author = "the control of the paper's appendix G.4"
    summary = "the proposed token is removed, and another is drawn"

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return step.redrawn


# By mode.
CONTROLS = {"sham": Sham(), "rr": Resample()}
