"""What a user asks of `tcr inspect`, checked before any model is loaded."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines import setting_checks as checks

DEFAULT_BUDGET = 12.0
# Results are stored under these, so that one folder's scans serve every choice of them.
_OF_THE_VIEW = ("knock_out", "decode", "final_norm")


@dataclass
class InspectSettings:
    task: str
    type: int | None = None
    budget: float = DEFAULT_BUDGET
    scan: str = "screened"
    fit: Any = None
    knock_out: str | None = None
    decode: str | None = None
    final_norm: bool = True
    seed: int = 0
    chat: bool = False
    system: str = ""
    demonstrations: int = 2
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    multiturn: bool = True

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "InspectSettings":
        return checks.settings_of(cls, arguments, "an inspection")

    def __post_init__(self) -> None:
        self.family, self.hops = checks.family_and_hops(self.task)
        numbers = [kind.number for kind in self.family.error_types]
        if self.type is not None and self.type not in numbers:
            raise TcrError(
                f"{self.family.name} has no error type {self.type!r}. Choose from: {numbers}."
            )
        checks.check_choice("scan", self.scan, checks.SCANS)
        checks.check_budget(self.budget)
        checks.check_whole("seed", self.seed, *checks.SEEDS)
        if self.fit is not None:
            self.fit = Path(self.fit).expanduser()
            if not (self.fit / "work" / "fit.json").is_file():
                raise TcrError(f"{self.fit} has no work/fit.json. Name the --out of a tcr fit.")

    def of_the_data(self) -> dict[str, Any]:
        apart = (*_OF_THE_VIEW, "fit", "multiturn")
        own = {k: v for k, v in asdict(self).items() if k not in apart}
        return own | PromptStyle.of(self).to_json() | {"task version": self.family.version}
