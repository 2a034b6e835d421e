"""How much attention each head gives to each of the question's items, with and without focus."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.rows import label_text
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.runtime.focus import Focus, Part, is_focused, relations
from lm_eval_tcr.runtime.hooks import hooked


def attention_to_items(
    prompted: PromptedModel, problem: Problem, focus: Focus | None
) -> torch.Tensor:
    """[layers, heads, steps, items]: the mean over the tokens of each step of the gold solution."""
    backbone, request = prompted.backbone, prompted.request(problem)
    solution = prompted.solution_tokens(request, problem)
    labels = torch.tensor(label_text(request, prompted.vocabulary, solution))
    steps, items = _members(labels, Part.STEP), _members(labels, Part.ITEM)
    steps /= steps.sum(0)
    places, by_layer = relations(labels[:, None], labels), []

    def add_bias(layer: int, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        assert focus is not None
        mask, table = kwargs["attention_mask"], focus.table(layer, key_heads=1)[0, 0]
        return args, kwargs | {"attention_mask": mask + table[:, places].to(mask)}

    def scale(layer: int, heads: torch.Tensor) -> torch.Tensor:
        assert focus is not None
        factors = torch.where(is_focused(labels)[:, None], focus.scales[layer], 1)
        return heads * factors[..., None].to(heads)

    def record(_: Any, __: Any, output: tuple[torch.Tensor, torch.Tensor]) -> None:
        by_layer.append(steps.T @ output[1][0].float().cpu() @ items)

    with ExitStack() as stack, prompted.decoder.evaluating(), _eager_attention(backbone.config):
        for index, layer in enumerate(backbone.layers):
            stack.enter_context(layer.self_attn.register_forward_hook(record))
            if focus:
                register = layer.self_attn.register_forward_pre_hook
                stack.enter_context(register(partial(add_bias, index), with_kwargs=True))
                stack.enter_context(hooked(backbone, [index], scale))
        tokens = backbone.tensor([[*request.tokens, *solution]])
        backbone.model(input_ids=tokens, use_cache=False, logits_to_keep=1)
    return torch.stack(by_layer)


def _members(labels: torch.Tensor, part: Part) -> torch.Tensor:
    """[tokens, steps]: 1 where the token is in this part, and has that step's number."""
    numbers = torch.where(labels % len(Part) == part, labels // len(Part), 0)
    return F.one_hot(numbers)[:, 1:].float()


@contextmanager
def _eager_attention(config: Any) -> Iterator[None]:
    """No other kind returns its weights."""
    usual, config._attn_implementation = config._attn_implementation, "eager"
    try:
        yield
    finally:
        config._attn_implementation = usual
