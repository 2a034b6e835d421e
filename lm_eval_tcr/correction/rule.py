"""All that a run does to the text, with no value left open. Each file of `rules/` subclasses it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from lm_eval_tcr.decoding.step import DecodingStep, Vote
from lm_eval_tcr.runtime.focus import Focus
from lm_eval_tcr.runtime.gates import Gate, Head, heads_text
from lm_eval_tcr.storage.bundles import SelectorName

if TYPE_CHECKING:
    from lm_eval_tcr.correction.bundles import Bundle

PAPERS_RULE, DEFAULT_TAU, DEFAULT_VOTES = "majority", 0.3, 3
CORRECTING_MODES = ("tcr", "tcr-gold")


@dataclass(frozen=True, eq=False)
class Rule:
    """The fields are the settings of the same names, and their defaults stand only here.

    A rule is both a detector (`fires`) and a corrector (`gates`, `choose`). A mode may put other
    parts in the place of either. `resolve` makes rules. One that needs a new setting adds it to
    `Settings`, to the fields here, and to its `recorded`.
    """

    # The bundle's file of learned numbers that the rule needs, if any.
    weights: ClassVar[str | None] = None
    # If false, it acts through `focus` at every token, and has no detector.
    triggers: ClassVar[bool] = True
    # Settings that the rule has no use for, with the values that describe what it does.
    fixed: ClassVar[Mapping[str, Any]] = {}
    stateless: ClassVar[bool] = True

    mode: str = "tcr"
    combine: str = PAPERS_RULE
    # Why `combine` is this one, as the words after "because".
    reason: str = ""
    bundle: "Bundle | None" = None
    transfer: bool = False
    heads: tuple[Head, ...] = ()
    selector: SelectorName | None = "random"
    skipped_heads: Mapping[str, tuple[Head, ...]] = field(default_factory=dict)
    tau: float = DEFAULT_TAU
    scales_tau: float | None = None
    entropy: str = "raw"
    votes: int = DEFAULT_VOTES
    scope: str = "context"
    # "entropy", "gold" or a user's object; None in the modes that never trigger.
    detector: Any = "entropy"
    corrector: Any = None
    guided: bool = False
    dola_layers: tuple[int, ...] = ()
    seed: int | None = None

    @property
    def focus(self) -> Focus | None:
        return None

    def fires(self, step: DecodingStep) -> bool:
        return step.entropy > self.tau

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        """The gated models to consult. `step.heads` are those that the selector picked."""
        raise NotImplementedError

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        """The token to write, given a vote for each gate.

        A vote's `token` heeds the repetition penalty and guided decoding, but its `logits` heed
        neither. So a rule that reads logits should choose among the votes' tokens.
        """
        raise NotImplementedError

    def summary(self) -> str:
        """What happens at a trigger, as the words after "At a trigger,"."""
        raise NotImplementedError

    def trigger_summary(self) -> str:
        """When `fires` says yes, as the words after "It triggers"."""
        return f"above an entropy of {self.tau:g}"

    @classmethod
    def defaults_from(cls, bundle: "Bundle", given: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that `bundle` offers, where the user has `given` these. None offers none."""
        heads, selector = given.get("heads", bundle.heads), bundle.selector
        if heads != bundle.heads and selector in bundle.trained:
            selector = None  # It scores the bundle's own heads.
        trained = bundle.trained.get(given.get("selector", selector))
        return {"heads": heads, "selector": selector, "tau": trained.tau if trained else bundle.tau}

    def gated_heads(self, family: str | None) -> tuple[Head, ...]:
        """The first head of each gate that may be asked, so that room is kept for its KV cache."""
        first_only = self.selector == "ranked" and not self.skipped_heads
        return self.heads[: self.votes] if first_only else self.heads

    def recorded(self) -> dict[str, Any]:
        """What this rule adds to `config.tcr`: its further settings, and a hash of any weights.

        Journals and caches are keyed by it, so what is left out here could be resumed wrongly.
        """
        skipped = {family: heads_text(heads) for family, heads in self.skipped_heads.items()}
        return {"skipped_heads": skipped} if skipped else {}

    def caution(self, families: Collection[str | None]) -> str | None:
        """A warning for a run on these families. None among them stands for other text."""
        return None

    @property
    def corrects(self) -> bool:
        """Whether the rule chooses the token, and not a control or a user's corrector."""
        return self.mode in CORRECTING_MODES and self.corrector is None
