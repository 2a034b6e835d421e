"""Gates, or a bundle's scales, on a model's own forward pass, outside our decoding loop."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import Cache

from lm_eval_tcr.correction.bundle_choice import choose_bundle
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.gates import Gate, rescaling
from lm_eval_tcr.runtime.general import CACHE_NAMES
from lm_eval_tcr.runtime.hooks import gate_applied
from lm_eval_tcr.storage.bundles import SCALES


@contextmanager
def apply_gates(
    model: Any,
    *gates: Gate,
    bundle: str | os.PathLike[str] | None = None,
    transfer: bool = False,
    prompt_length: int | None = None,
) -> Iterator[None]:
    """Inside the block, the gates and the bundle's learned scales act on every forward pass.

    The scales, like any gate with `scope="response"`, act from the prompt's last token on. They
    need `prompt_length`, which counts any padding on the left.
    """
    layout = Layout(model)
    if bundle is not None:
        gates = (*gates, _scales_of(bundle, transfer, layout))
    _check(gates, prompt_length, layout)
    in_response = 0

    def note_pass(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal in_response
        if prompt_length is not None:
            in_response = _tokens_in_response(args, kwargs, prompt_length)

    with ExitStack() as stack:
        # Code that was compiled earlier would never call a new hook.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(layout.decoder.register_forward_pre_hook(note_pass, with_kwargs=True))
        for gate in gates:
            reach = (lambda: in_response) if gate.scope == "response" else (lambda: sys.maxsize)
            stack.enter_context(gate_applied(layout, gate, reach))
        yield


def _tokens_in_response(args: tuple[Any, ...], kwargs: dict[str, Any], prompt_length: int) -> int:
    """How many of a pass's last tokens lie at the prompt's last token or after it."""
    inputs = (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args)
    length = next(given for given in inputs if given is not None).shape[1]
    caches = (*map(kwargs.get, CACHE_NAMES), *(arg for arg in args if isinstance(arg, Cache)))
    cache = next((cache for cache in caches if cache is not None), None)
    if not isinstance(cache, Cache | None):
        raise TcrError(
            f"A {type(cache).__name__} doesn't tell where a response begins. Use `generate` with "
            "its usual cache."
        )
    cached = 0 if cache is None else int(cache.get_seq_length())
    # A prompt may be read in pieces, but not one token at a time, and not without a cache.
    is_past_the_prompt = (cached and length == 1) or kwargs.get("use_cache") is False
    if is_past_the_prompt and cached + length < prompt_length:
        raise TcrError(
            f"prompt_length={prompt_length} is more than this prompt has. Give each batch a block "
            "of its own, with prompt_length=input_ids.shape[1]."
        )
    mask = kwargs.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.dim() == 2:
        is_real = mask[:, :prompt_length].bool()
        if (is_real.any(1) & ~is_real[:, -1]).any():
            raise TcrError("A prompt ends in padding, so the gates would miss it. Pad on the left.")
    return cached + length - (prompt_length - 1)


def _scales_of(name: str | os.PathLike[str], transfer: bool, layout: Layout) -> Gate:
    bundle = choose_bundle(Settings(bundle=os.fspath(name), transfer=transfer), layout)
    if not (bundle and bundle.has(SCALES)):
        raise TcrError(
            f"The bundle {os.fspath(name)} has no learned scales. Its vote and its focus act only "
            "through CorrectedModel."
        )
    return rescaling(bundle.scale_tensor())


def _check(gates: tuple[Gate, ...], prompt_length: Any, layout: Layout) -> None:
    if not gates or not all(isinstance(gate, Gate) for gate in gates):
        raise TcrError(
            'apply_gates takes gates, as in apply_gates(model, Gate("0:7")), or bundle=.'
        )
    for gate in gates:
        layout.check_gate(gate)
    scopes = {gate.scope for gate in gates}
    if "token" in scopes:
        raise TcrError(
            'A gate with scope="token" would stay in the model\'s cache for later tokens. '
            "Use another scope, or CorrectedModel."
        )
    if "response" not in scopes and prompt_length is not None:
        raise TcrError('prompt_length has no effect here. Give the gates scope="response".')
    if "response" in scopes and not (type(prompt_length) is int and prompt_length >= 1):
        raise TcrError(
            'Learned scales, and gates with scope="response", act from the prompt\'s last token '
            "on. Give its number of tokens, as in prompt_length=input_ids.shape[1]."
        )
