"""What a user asks of `tcr inspect`, checked before any model is loaded."""

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import get_family, parse_task
from lm_eval_tcr.problems.discovery import locations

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

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "InspectSettings":
        names = [own.name for own in fields(cls)]
        if unknown := set(arguments) - set(names):
            raise TcrError(
                f"`{min(unknown)}` is no setting of an inspection. Choose from: {', '.join(names)}."
            )
        return cls(**arguments)

    def __post_init__(self) -> None:
        self.hops: int | None = None
        if self.task in locations()[0]:
            self.family = get_family(self.task)
        else:
            self.family, self.hops = parse_task(self.task)
        numbers = [kind.number for kind in self.family.error_types]
        if self.type is not None and self.type not in numbers:
            raise TcrError(
                f"{self.family.name} has no error type {self.type!r}. Choose from: {numbers}."
            )
        if self.scan not in ("screened", "exact"):
            raise TcrError(f"scan={self.scan!r} is unknown. Choose from: screened, exact.")
        if not (isinstance(self.budget, int | float) and 0 < self.budget < math.inf):
            raise TcrError(f"budget={self.budget!r} must be a number of minutes above 0.")
        if not (isinstance(self.seed, int) and 0 <= self.seed <= 2**31):
            raise TcrError(f"seed={self.seed!r} must be a whole number from 0 to {2**31:,}.")
        if self.fit is not None:
            self.fit = Path(self.fit).expanduser()
            if not (self.fit / "work" / "fit.json").is_file():
                raise TcrError(f"{self.fit} has no work/fit.json. Name the --out of a tcr fit.")

    def of_the_data(self) -> dict[str, Any]:
        own = {k: v for k, v in asdict(self).items() if k not in (*_OF_THE_VIEW, "fit")}
        return own | {"task version": self.family.version}
