"""Reasoning-hop tasks and Test-time Correction of Reasoning for lm-evaluation-harness.

The names below load on first use, since most of them need torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lm_eval_tcr.corrected_model import CorrectedModel
    from lm_eval_tcr.correction.applying import apply_gates
    from lm_eval_tcr.decoding.step import Corrector, DecodingStep, Detector, Vote
    from lm_eval_tcr.errors import TcrError
    from lm_eval_tcr.harness import register
    from lm_eval_tcr.pipelines.baseline.pipeline import train_baseline
    from lm_eval_tcr.pipelines.fit.pipeline import Fit, NothingToFitError
    from lm_eval_tcr.pipelines.horizon.pipeline import measure_horizons
    from lm_eval_tcr.pipelines.inspect.pipeline import inspect_model
    from lm_eval_tcr.runs.horizons import Horizon, read_horizons
    from lm_eval_tcr.runtime.gates import Gate, Head
    from lm_eval_tcr.storage.traces import Response, Trigger

__all__ = [
    "CorrectedModel",
    "Corrector",
    "DecodingStep",
    "Detector",
    "Fit",
    "Gate",
    "Head",
    "Horizon",
    "NothingToFitError",
    "Response",
    "TcrError",
    "Trigger",
    "Vote",
    "apply_gates",
    "inspect_model",
    "measure_horizons",
    "read_horizons",
    "register",
    "train_baseline",
]

_HOMES = {
    "corrected_model": ("CorrectedModel",),
    "correction.applying": ("apply_gates",),
    "storage.traces": ("Response", "Trigger"),
    "decoding.step": ("Corrector", "DecodingStep", "Detector", "Vote"),
    "errors": ("TcrError",),
    "harness": ("register",),
    "pipelines.baseline.pipeline": ("train_baseline",),
    "pipelines.fit.pipeline": ("Fit", "NothingToFitError"),
    "pipelines.horizon.pipeline": ("measure_horizons",),
    "pipelines.inspect.pipeline": ("inspect_model",),
    "runs.horizons": ("Horizon", "read_horizons"),
    "runtime.gates": ("Gate", "Head"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
