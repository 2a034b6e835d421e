"""The check at load, which picks an engine whose pass is the model's, and in which gates act."""

import logging

import torch

from lm_eval_tcr.errors import TcrError, first_line
from lm_eval_tcr.runtime.architecture import unsupported
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.focus import TABLE_SHAPE, Focus, Part, label
from lm_eval_tcr.runtime.gates import Gate
from lm_eval_tcr.runtime.general import GeneralEngine
from lm_eval_tcr.runtime.memory import is_out_of_memory
from lm_eval_tcr.runtime.runner import Query, Runner

logger = logging.getLogger(__name__)

_MISFITS = (TypeError, ValueError, AttributeError, LookupError, RuntimeError, AssertionError)


@torch.no_grad()
def verify(backbone: Backbone, tokens: list[int]) -> None:
    """Leaves the backbone with the fastest engine that passes, or refuses the model."""
    inputs = torch.tensor([tokens], device=backbone.device)
    expected = backbone.model(input_ids=inputs, use_cache=False).logits[0]
    expected = expected.float().to(backbone.device)
    if not expected[-1].isfinite().all():
        raise TcrError("The model's logits are not finite. Try dtype=bfloat16 or dtype=float32.")
    backbone.obstacle = backbone.obstacle or _fault(backbone, tokens, expected)
    if backbone.obstacle is None:
        logger.info("Engine: fast.")
        if backbone.on_accelerator and (fault := _pool_fault(backbone, tokens)):
            backbone.pool_fault = fault
            logger.warning("Each row attends by itself, which is slower: the pool %s.", fault)
        return
    fault = _fault(backbone, tokens, expected, cached=True)
    if fault := fault and _fault(backbone, tokens, expected, cached=False):
        raise _refusal(backbone, fault)
    uncached = " Its cache can't be used, so the whole text is read again for each token."
    logger.warning(
        "Engine: general, because the fast one doesn't fit %s: %s. The model's own forward pass "
        "reads one text at a time, which is slower.%s",
        backbone.architecture,
        backbone.obstacle,
        "" if backbone.general and backbone.general.is_cached else uncached,
    )


def _fault(
    backbone: Backbone, tokens: list[int], expected: torch.Tensor, cached: bool | None = None
) -> str | None:
    """Of the general engine, if `cached` is given.

    It reads `tokens` in pieces, so that a cache that is ignored shows too, as does a model that
    looks ahead. The general engine has a way of its own to take a single token.
    """
    last = len(tokens) - 1
    cuts = [last // 2, last] if cached is None else [last // 2, last - 1, last]
    try:
        if cached is not None:
            backbone.general = GeneralEngine(backbone, cached)
        runner = Runner(backbone)
        context = runner.open(tokens, len(tokens) + 1)
        queries = [Query(context, None, [cut]) for cut in cuts]
        queries.append(Query(context, Gate(backbone.heads), [last]))
        states = torch.cat([runner.read([query])[:, 0] for query in queries])
        intact, gated = backbone.logits(states).split(len(cuts))
    except _MISFITS as error:
        if is_out_of_memory(error):
            raise
        cause = first_line(error)
        return f"{'its layers' if cached is None else 'its tokens'} can't be run in turn ({cause})"
    wanted = expected[cuts]
    agrees = _agreeing(backbone, intact, wanted)
    if not (agrees[-1] if cached is None else agrees.all()):
        return "run in pieces, it gives other logits than it does whole"
    if not (gated[0] - intact[-1]).norm() > 1e-5 * wanted[-1].norm():
        return "closing every gate leaves its logits unchanged"
    return None


def _pool_fault(backbone: Backbone, tokens: list[int]) -> str | None:
    """Compares attention over the pool with `SpanAttention`, which `_fault` has checked."""
    expected = _mixed_logits(Runner(backbone), tokens)
    try:
        logits = _mixed_logits(Runner(backbone, pooled=True), tokens)
    except _MISFITS as error:
        if is_out_of_memory(error):
            raise
        return f"can't be used ({first_line(error)})"
    return None if _agreeing(backbone, logits, expected).all() else "gives other logits"


def _mixed_logits(runner: Runner, tokens: list[int]) -> torch.Tensor:
    """Of a plain text, a gate on one of its tokens, and a shorter text under focus."""
    backbone, last, half = runner.backbone, len(tokens) - 1, len(tokens) // 2
    plain = runner.open(tokens, len(tokens))
    focused = runner.open(tokens[:0:-1], len(tokens), half)
    biases = torch.zeros(backbone.layer_count, backbone.head_count, *TABLE_SHAPE)
    biases[:, :, :, Part.ITEM] = 2
    focused.focus = Focus(biases, torch.ones(biases.shape[:2])).to(backbone.device)
    focused.labels = [label(Part.ITEM if n < half - 1 else Part.STEP, 1) for n in range(last)]
    passes = [[Query(plain, None, [at]), Query(focused, None, [at - 1])] for at in (half, last)]
    passes.append([Query(plain, Gate(backbone.heads[0], scope="token"), [half, last])])
    return backbone.logits(torch.cat([runner.read(queries)[:, 0] for queries in passes]))


def _agreeing(backbone: Backbone, logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """For each position, whether they differ by no more than rounding could explain."""
    model = backbone.model
    exact = model.dtype == torch.float32 and not torch.is_autocast_enabled(backbone.device.type)
    # Some back ends round the activations too, by what else is in the pass.
    exact &= not getattr(model, "is_quantized", False)
    return (logits - expected).norm(dim=1) <= (1e-2 if exact else 0.15) * expected.norm(dim=1)


def _refusal(backbone: Backbone, reason: str) -> TcrError:
    if not backbone.is_quantised:
        return unsupported(backbone.architecture, reason)
    return TcrError(
        f"This model is quantised, and in that form its heads can't be gated: {reason}. "
        "Load it unquantised (dtype=bfloat16 takes half of float32's memory), or use --model hf."
    )
