"""`baseline.json`, which says what a baseline was trained on and how its training went."""

from typing import Any, ClassVar

from lm_eval_tcr.storage.formats import Stored, Versioned


class TaskData(Stored):
    """`sites` are the places with a loss: each token of a solution for LoFiT, else the errors."""

    texts: int
    sites: int


class BaselinePlan(Stored):
    """Each stage takes `steps` steps. `tokens` are those that all stages read."""

    tasks: dict[str, TaskData]
    stages: int
    steps: int
    tokens: int


class BaselineFile(Versioned):
    NAME: ClassVar[str] = "baseline.json"

    model: str
    fingerprint: str
    settings: dict[str, Any]
    plan: BaselinePlan
    heads: str | None
    # The loss before each step, by what was trained.
    losses: dict[str, list[float]]
