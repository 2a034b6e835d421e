"""A checkpoint of a training, which is one safetensors file in a work folder.

    <n>/step, <n>/exp_avg, <n>/exp_avg_sq    Adam's state of parameter n
    weights/<n>, losses                      the parameters, and every loss so far

In place of the second line, a selector's has `now/<name>` and `best/<name>` for its weights, and
`progress`, the bytes of a `SelectorProgress` in JSON.
"""

from lm_eval_tcr.storage.fits import CurvePoint
from lm_eval_tcr.storage.formats import Stored

# The first release's checkpoints of the scales have other names for the same tensors.
RENAMED_TENSORS = {
    "scales": "weights/0",
    "step": "0/step",
    "exp_avg": "0/exp_avg",
    "exp_avg_sq": "0/exp_avg_sq",
}


class SelectorProgress(Stored):
    step: int
    sites: int
    losses: list[float]  # since the last point of the curve
    curve: list[CurvePoint]
    best: float  # the highest sum of the two hit rates so far
