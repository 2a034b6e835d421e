"""The check at load that this package's forward pass is the model's, and that gates act."""

import torch

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.architecture import unsupported
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.runtime.memory import is_out_of_memory
from lm_eval_tcr.runtime.runner import Query, Runner


@torch.no_grad()
def verify(backbone: Backbone, tokens: list[int]) -> None:
    """Reads `tokens` in two pieces, so that a cache that is ignored shows too."""
    model = backbone.model
    inputs = torch.tensor([tokens], device=backbone.device)
    expected = model(input_ids=inputs, use_cache=False).logits[0, -1].float().to(backbone.device)
    every_head = Gate(
        Head(layer, head)
        for layer in range(backbone.layer_count)
        for head in range(backbone.head_count)
    )
    runner = Runner(backbone, pooled=backbone.on_accelerator)
    context, last = runner.open(tokens, len(tokens)), len(tokens) - 1
    try:
        runner.read([Query(context, None, [last // 2])])
        intact, gated = (
            backbone.logits(runner.read([Query(context, gate, [last])])[0, 0])
            for gate in (None, every_head)
        )
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise _refusal(backbone, f"its layers can't be run one by one ({error})") from error
    if not expected.isfinite().all():
        raise TcrError("The model's logits are not finite. Try dtype=bfloat16 or dtype=float32.")
    exact = model.dtype == torch.float32 and not torch.is_autocast_enabled(backbone.device.type)
    tolerance = (1e-2 if exact else 0.15) * expected.norm()
    if not (intact - expected).norm() <= tolerance:
        raise _refusal(backbone, "run layer by layer, it gives other logits than it does whole")
    if not (gated - intact).norm() > 1e-5 * expected.norm():
        raise _refusal(backbone, "closing every gate leaves its logits unchanged")


def _refusal(backbone: Backbone, reason: str) -> TcrError:
    if not backbone.is_quantised:
        return unsupported(backbone.architecture, reason)
    return TcrError(
        f"This model is quantised, and in that form its heads can't be gated: {reason}. "
        "Load it unquantised (dtype=bfloat16 takes half of float32's memory), or use --model hf."
    )
