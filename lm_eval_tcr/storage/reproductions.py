"""The files of `tcr reproduce`, and where each one lies in its folder.

A cell is the run of one method on one task with one seed. Shares run from 0 to 1.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.fits import HitRates
from lm_eval_tcr.storage.formats import Stored, Versioned, VersionError
from lm_eval_tcr.storage.measurements import Measured
from lm_eval_tcr.storage.text_files import write_whole
from lm_eval_tcr.storage.work_folders import damaged

CELL_FILE = "cell.json"  # Beside each cell's lm-eval logs.
TRAINING_FILE = "reproduce.json"  # Beside each finished fit or baseline.
LAYOUT_FILE = "work/layout.json"
REPORT_FILE = "report.json"

_File = TypeVar("_File", bound="_Recomputable")


class _Recomputable(Versioned):
    """A file that the command writes again if it is missing."""

    @classmethod
    def read(cls: type[_File], path: Path) -> _File:
        try:
            return super().read(path)
        except TcrError as error:
            if isinstance(error.__context__, VersionError):
                raise TcrError(f"{error} Upgrade.") from None
            raise damaged(path) from None

    def write(self, path: Path) -> None:
        write_whole(path, self.to_bytes(indent=1))


class DecodingTime(Stored):
    """Seconds of decoding, and the responses that they gave. A kill loses the time in progress."""

    model_config = ConfigDict(populate_by_name=True)

    responses: int
    wall: float
    cpu: Annotated[float, Field(alias="processor")]

    @staticmethod
    def total(parts: Collection["DecodingTime"]) -> "DecodingTime":
        return DecodingTime(
            responses=sum(part.responses for part in parts),
            wall=sum(part.wall for part in parts),
            cpu=sum(part.cpu for part in parts),
        )


class Batch(Stored):
    """What a timing was taken on."""

    device: str
    rows: int


class PieceRecord(_Recomputable):
    """Says that these of a cell's problems, by their numbers, have responses in its journal."""

    problems: list[int]
    time: DecodingTime
    batch: Batch | None = None


class Mean(Measured):
    """`n` counts problems. A paired change also counts those that were fixed and broken."""

    n: int
    responses: int | None = None
    fixed: int | None = None
    broken: int | None = None


# By selector, then by "in_distribution" and "out_of_distribution".
HitRatesBySelector = dict[str, dict[str, HitRates | None]]


class CellRecord(_Recomputable):
    method: str
    task: str
    seed: int
    problems: int
    # The task's version, or a digest of Big-GSM's rows.
    data: str
    # The part of `config.tcr` that bears on this method.
    settings: dict[str, Any]
    time: DecodingTime
    batches: list[Batch] = Field(default_factory=list)
    hit_at_1: HitRatesBySelector | None


class HopTrial(Stored):
    """A unit of the work folder: the plain model's chains on validation problems of one task."""

    problems: int
    right: int
    out_of_tokens: int = 0


class HopSearch(Stored):
    """`hops` is None if no hop count was in the range. `trials` are by task."""

    hops: int | None
    trials: dict[str, HopTrial]

    def scores(self) -> list[str]:
        return [f"{task} {trial.right} of {trial.problems}" for task, trial in self.trials.items()]


class TrainingRecord(_Recomputable):
    """The options that a fit or baseline was asked with, and the arguments that load a baseline."""

    options: dict[str, Any]
    model_args: dict[str, Any] = Field(default_factory=dict)


class Conditions(_Recomputable):
    """What the folder's last command asked for."""

    model: str
    protocol: str
    split: str
    data_seed: int
    guided: bool
    generation: dict[str, Any]
    # Those of Table 2, Table 4, Figure 8 and Table 11.
    tasks: list[str]
    error_tasks: list[str]
    sweep_tasks: list[str]
    other_tasks: list[str]
    prompt: str
    # From the paper's protocol, in this command and in every earlier one.
    departures: list[str]
    thinks: bool = False
    # By family.
    searches: dict[str, HopSearch]
    # The usual methods that were not run, each with the reason.
    left_out: dict[str, str]


class Layout(Conditions):
    # The number of problems in each cell that the command asked for.
    cells: dict[str, int]


# By method, or by a pair of methods; then by task.
MeansByMethod = dict[str, dict[str, Mean]]


class Accuracy(Stored):
    shares: MeansByMethod
    changes: MeansByMethod


class ErrorTypes(Stored):
    """The plain model on one task. `key_share` and `types` are shares of its first errors."""

    exact_match_valid: Mean | None
    chain_correct: Mean
    off_template: Mean | None
    incomplete: Mean | None
    key_types: list[str]
    key_share: Mean | None
    types: dict[str, float]


class Cost(DecodingTime):
    """Here the seconds are for one response, averaged over the tasks."""

    wall_over_base: float | None
    cpu_over_base: Annotated[float | None, Field(alias="processor_over_base")]


class CellTiming(DecodingTime):
    problems: int


class PaperErrorTypes(Stored):
    accuracy: float
    key_share: float
    key_types: list[int]


class PaperValues(Stored):
    """What the paper prints for one model. Its shares are in %."""

    hit_at_1: dict[str, dict[str, float]] = Field(default_factory=dict)
    accuracy: dict[str, dict[str, float]]
    errors: dict[str, PaperErrorTypes] = Field(default_factory=dict)
    tokens: dict[str, dict[str, float]] = Field(default_factory=dict)
    note: str = ""


class Report(Conditions):
    """Every figure of a reproduction."""

    # Those of `notices` that also go under each exported table.
    caveats: list[str]
    # Each method's settings and seeds. A setting that differs between its cells is a list.
    methods: dict[str, dict[str, Any]]
    table_1: HitRatesBySelector | None
    table_2: dict[str, Accuracy]  # By metric.
    table_4: dict[str, ErrorTypes]  # By task.
    figure_8: dict[str, MeansByMethod]  # By metric.
    big_gsm: Accuracy
    tokens: MeansByMethod
    cost: dict[str, Cost]
    # The methods that were timed on another device than `base`, or in batches of another size.
    unlike_batches: list[str]
    cells: dict[str, CellTiming]
    paper: PaperValues | None
    notices: list[str]
