"""What a user asks of `tcr inspect`, checked before any model is loaded."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import field_validator, model_validator

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.settings import Minutes, PromptOptions, ScanKind, Seed, family_and_hops
from lm_eval_tcr.problems import Family
from lm_eval_tcr.storage.work_folders import WorkFolder

DEFAULT_BUDGET = 12.0


class InspectOptions(PromptOptions):
    one_of_them: ClassVar[str] = "a setting of an inspection"

    task: str
    type: int | None = None
    budget: Minutes = DEFAULT_BUDGET
    scan: ScanKind = "screened"
    fit: Path | None = None
    seed: Seed = 0
    # Results are stored under the names of these three, so one folder's scans serve every choice.
    knock_out: Any = None
    decode: Any = None
    final_norm: bool = True

    @field_validator("fit")
    @classmethod
    def _is_a_fit(cls, folder: Path | None) -> Path | None:
        if folder and not WorkFolder(folder, "fit").is_started:
            raise TcrError(f"{folder} has no work/fit.json. Name the --out of a tcr fit.")
        return folder

    @model_validator(mode="after")
    def _has_the_type(self) -> "InspectOptions":
        numbers = [kind.number for kind in self.family.error_types]
        if self.type is not None and self.type not in numbers:
            raise TcrError(
                f"{self.family.name} has no error type {self.type!r}. Choose from: {numbers}."
            )
        return self

    @property
    def family(self) -> Family:
        return family_and_hops(self.task)[0]

    @property
    def hops(self) -> int | None:
        return family_and_hops(self.task)[1]

    def identity(self) -> dict[str, Any]:
        """The settings that the sites and scans depend on, which a folder can't change."""
        chosen = self.model_dump(include={"task", "type", "budget", "scan", "seed"})
        return chosen | self.prompt_style().to_json() | {"task version": self.family.version}
