"""`bundle.json`, which names a model, the heads to correct it with, and their settings."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from lm_eval_tcr.storage.formats import Stored, Versioned

# The stems of a bundle's safetensors files. A trained selector's file has the selector's name.
# `scales.safetensors` holds one tensor, `scales`, of layers by heads.
# `focus.safetensors` holds `biases` and `scales`, as runtime/focus.py lays them out.
# `abstaining.safetensors` holds a probe, with a row for the intact model before those of the heads.
FINGERPRINT, SCALES, FOCUS, ABSTAINING = "fingerprint", "scales", "focus", "abstaining"
TRAINED_SELECTORS = ("probe", "lora")

SelectorName = Literal["ranked", "random", "probe", "lora"]
Tau = Annotated[float, Field(strict=True, ge=0)]


class ModelShape(Stored):
    name: Annotated[str, BeforeValidator(str)]  # Written by hand, it may be a number or null.
    layers: int
    heads: int


class Scales(Stored):
    """`families` are those that the scales were trained on."""

    tau: Tau
    families: list[str] = Field(default_factory=list)


class TrainedFocus(Stored):
    """`otherwise` is the rule for a run that asks for a trigger, which focus doesn't have."""

    families: list[str] = Field(default_factory=list)
    otherwise: str | None = None


class TrainedSelector(Stored):
    tau: Tau | None
    backbone: str | None = None


class BundleFile(Versioned):
    """Heads are written as for the `heads` argument."""

    model_config = ConfigDict(extra="forbid")

    model: ModelShape
    heads: Any
    selector: SelectorName | None = None
    tau: Tau | None = None
    combine: str | None = None
    scales: Scales | None = None
    focus: TrainedFocus | None = None
    abstaining: TrainedSelector | None = None
    # By family, those of `heads` without which the model can't do that task at all.
    basic: dict[str, Any] = Field(default_factory=dict)
    source: Any = ""
    # The fields of a `PromptStyle`.
    prompt: Any = None
    trained: dict[SelectorName, TrainedSelector] = Field(default_factory=dict)
    # Of each safetensors file, by its stem.
    sha256: dict[str, str] = Field(default_factory=dict)

    @property
    def rule_with_trigger(self) -> str | None:
        """The `combine` that it prefers, focus aside. None stands for the paper's."""
        if self.combine != FOCUS:
            return self.combine
        return self.focus.otherwise if self.focus else None
