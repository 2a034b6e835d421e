"""`fit.json`, which holds every figure of a `tcr fit`, and its parts, which are units of work."""

from typing import Any, ClassVar

from lm_eval_tcr.storage.bundles import ModelShape
from lm_eval_tcr.storage.formats import Stored, Versioned
from lm_eval_tcr.storage.measurements import Measured, Trial


class FitPlan(Stored):
    """`problems`, `validation` and `scales` count problems a family; `unit`, problems a file."""

    trials: dict[str, list[Trial]]
    problems: int
    validation: int
    unit: int
    scan_sites: int
    screened_share: float
    first_layers: int
    tokens_a_second: float
    minutes: float
    # A plan that was stored without it trains no scales.
    scales: int = 0
    # The same holds for focus, which counts problems a task.
    focus: int = 0


class ScannedModel(Stored):
    """`work/model.json`, for the head maps of a fit that has no bundle."""

    model: ModelShape


class OutOfTokens(Stored):
    """How many sampled responses were cut off, and of how many."""

    count: int
    of: int


class TypeCounts(Stored):
    name: str
    first_errors: int
    error_sites: int
    correct_sites: int


class FamilySites(Stored):
    """What a family's training texts hold. `texts` are by source, and `types` by their number."""

    texts: dict[str, int]
    key_types: list[int]
    types: dict[str, TypeCounts]
    out_of_tokens: OutOfTokens | None = None

    @property
    def error_sites(self) -> int:
        return sum(counts.error_sites for counts in self.types.values())


class LabelCounts(Stored):
    """A part's errors, those that no candidate head repairs, and each head's repairs."""

    errors: int
    dropped: int
    repairs: dict[str, int]

    @property
    def repairable(self) -> int:
        return self.errors - self.dropped


class HitRates(Stored):
    """Hit@1 (the paper's Table 1): how often the head that is chosen repairs the error."""

    sampled: Measured
    argmax: Measured
    random: Measured
    argmax_less_random: Measured
    best_fixed: Measured
    argmax_less_best_fixed: Measured
    sites: int
    problems: int


class CurvePoint(Stored):
    """The last three are left out where no validation problem has an error to repair."""

    step: int
    epoch: float
    training_loss: float
    validation_loss: float | None = None
    hit_sampled: float | None = None
    hit_argmax: float | None = None


class SelectorTraining(Stored):
    # For `in_distribution` and `out_of_distribution`. None where there is no site to measure.
    hit_at_1: dict[str, HitRates | None]
    curve: list[CurvePoint]


class SolutionTraining(Stored):
    """What the scales or focus were trained on. Focus's `curve` is the loss for each hop."""

    tasks: list[str]
    problems: int
    curve: list[float]


class TauEffect(Stored):
    """The tokens of gold solutions that a rule fixes and breaks, with this threshold."""

    tau: float
    errors: int
    fixed: int
    broken: int
    problems: int
    net_per_problem: Measured
    # Problems with no wrong token, with the rule and without. The first release left these out.
    right_chains: int | None = None
    plain_chains: int | None = None

    @property
    def net(self) -> int:
        return self.fixed - self.broken


class Calibration(Stored):
    """`tau` is chosen on the part `validation` of `by_tau`, and reported on the part `check`."""

    tau: float
    by_tau: dict[str, list[TauEffect]]


class SelectorResult(Calibration, SelectorTraining):
    pass


class ScalesResult(Calibration, SolutionTraining):
    # On the validation problems of the families that the scales were not trained on.
    elsewhere: list[TauEffect]


class FitFile(Versioned):
    NAME: ClassVar[str] = "fit.json"

    model: str
    fingerprint: str
    heads: str
    # Those of the work folder's record, with `loss`, `held_out` and a LoRA selector's `backbone`.
    settings: dict[str, Any]
    plan: FitPlan
    sites: dict[str, FamilySites]
    # By part of the data: `train`, `validation`, `check` and `held_out`.
    labels: dict[str, LabelCounts]
    selectors: dict[str, SelectorResult]
    # Both are left out if no scales were trained.
    scales: ScalesResult | None = None
    combine: str | None = None


class FocusCheck(Stored):
    """Validation chains that are `right` under focus, and how that differs from its rival."""

    task: str
    problems: int
    right: int
    fixed: int
    broken: int

    @property
    def unchanged(self) -> int:
        return self.problems - self.fixed - self.broken


class FocusFile(Versioned):
    """Apart from `fit.json`, since focus can be added to a bundle that no fit made."""

    NAME: ClassVar[str] = "focus.json"

    training: SolutionTraining
    rival: str
    validation: list[FocusCheck]
    combine: str


class AbstainingFile(Calibration, Versioned):
    """`problems` is the number for each task, and `sites` the number that was trained on."""

    NAME: ClassVar[str] = "abstaining.json"

    tasks: list[str]
    problems: int
    sites: int
