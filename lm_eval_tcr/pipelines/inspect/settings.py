"""What a user asks of `tcr inspect`, checked before any model is loaded."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.settings import (
    AnyPath,
    Minutes,
    PromptOptions,
    ScanKind,
    Seed,
    family_and_hops,
)
from lm_eval_tcr.problems import Family
from lm_eval_tcr.runs.head_maps import check_has_scans
from lm_eval_tcr.storage.work_folders import WorkFolder

DEFAULT_BUDGET = 12.0


class InspectSettings(PromptOptions):
    one_of_them: ClassVar[str] = "a setting of an inspection"

    task: str
    type: int | None = None
    budget: Minutes = DEFAULT_BUDGET
    scan: ScanKind = "screened"
    fit: AnyPath | None = None
    seed: Seed = 0
    # Results are stored under the names of these, so one folder's scans serve every choice.
    knock_out: Any = None
    decode: Any = None
    attend: Any = None
    bundle: Any = None
    final_norm: Annotated[bool, BeforeValidator(lambda given: given or False)] = True

    @classmethod
    def of(cls, options: dict[str, Any]) -> "InspectSettings":
        settings = cls(**options)
        family, kind = settings.family, settings.type
        numbers = [error_type.number for error_type in family.error_types]
        if kind is not None and kind not in numbers:
            raise TcrError(f"{family.name} has no error type {kind}. Choose from: {numbers}.")
        if settings.fit and not WorkFolder(settings.fit, "fit").is_started:
            raise TcrError(f"{settings.fit} has no work/fit.json. Name the --out of a tcr fit.")
        if settings.fit:
            check_has_scans(WorkFolder(settings.fit, "fit"))
        return settings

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
