"""The arguments that `tcr-hf` and `CorrectedModel` share, checked before a model is loaded."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ByteSize, Field, PlainValidator, field_validator, model_validator

from lm_eval_tcr.correction.rule import CORRECTING_MODES
from lm_eval_tcr.correction.rules import rules
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import Options, Whole
from lm_eval_tcr.runtime.gates import Head, parse_heads
from lm_eval_tcr.storage.bundles import SelectorName, Tau

PLAIN_MODES = ("base", "dola")
_TRIGGER_SETTINGS = ("tau", "scales_tau", "entropy", "detector")
ParsedHeads = Annotated[tuple[Head, ...], PlainValidator(parse_heads)]


class Settings(Options):
    """What the user gave. `resolve` fills in each None, from the bundle or the rule's default."""

    one_of_them: ClassVar[str] = "a model argument"

    mode: Literal["base", "tcr", "tcr-gold", "sham", "rr", "dola"] = "tcr"
    bundle: Any = None
    transfer: bool = False
    combine: str | None = None
    heads: ParsedHeads | None = None
    selector: SelectorName | None = None
    skip_basic: bool = True
    skipped_heads: dict[str, ParsedHeads] | None = None
    tau: Tau | None = None
    scales_tau: Tau | None = None
    entropy: Literal["raw", "processed"] = "raw"
    votes: Annotated[Whole, Field(ge=1)] | None = None
    scope: Literal["context", "response", "token"] | None = None
    detector: Any = None
    corrector: Any = None
    guided: bool = False
    dola_layers: Any = None
    seed: Whole | None = None
    # These change the cost, and never the text.
    drafts: bool = True
    fast_linear: bool = True
    branch_memory: Annotated[ByteSize, Field(ge=1)] | None = None

    @field_validator("branch_memory", mode="wrap")
    @classmethod
    def _is_a_size(cls, size: Any, parse: Callable[[Any], Any]) -> Any:
        text = str(size).strip().lower()
        try:
            return None if size is None else parse(text.removesuffix("b") + "b")  # As in 2Gi.
        except ValueError:
            raise TcrError(
                f"branch_memory={size!r} is not a size. Write it like 2GiB or 500MB."
            ) from None

    @field_validator("combine")
    @classmethod
    def _is_a_rule(cls, name: str | None) -> str | None:
        if name is not None and name not in rules():
            raise TcrError(f"combine={name!r} is unknown. Choose from: {', '.join(rules())}.")
        return name

    @model_validator(mode="after")
    def _do_not_conflict(self) -> "Settings":
        if self.mode in PLAIN_MODES:
            if (self.detector, self.corrector) != (None, None):
                raise TcrError(f"mode={self.mode} has no detector or corrector. Use mode=tcr.")
        elif self.combine is not None:
            rule = rules()[self.combine]
            if rule.weights and self.corrector is not None:
                raise TcrError(
                    f"combine={self.combine} and `corrector` both choose the token. Keep one."
                )
            if not rule.triggers and self.trigger_setting:
                raise TcrError(
                    f"combine={self.combine} has no trigger, so it doesn't go with "
                    f"{self.trigger_setting}. Leave one of them out."
                )
            for name, value in rule.fixed.items():
                if getattr(self, name) not in (None, value):
                    raise TcrError(
                        f"combine={self.combine} takes no `{name}`. Leave it out, or use "
                        "combine=majority."
                    )
        return self

    @property
    def needs_heads(self) -> bool:
        return self.mode in CORRECTING_MODES and self.corrector is None

    @property
    def needed_weights(self) -> str | None:
        return None if self.combine is None else rules()[self.combine].weights

    @property
    def trigger_setting(self) -> str | None:
        """The first setting that only a rule with a trigger has a use for."""
        if self.mode not in ("tcr", *PLAIN_MODES):
            return f"mode={self.mode}"
        given = [name for name in _TRIGGER_SETTINGS if getattr(self, name) not in (None, "raw")]
        return f"`{given[0]}`" if given else None
