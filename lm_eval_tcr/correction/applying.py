"""Gates, or a bundle's scales, on a model's own forward pass, outside our decoding loop."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import Cache

from lm_eval_tcr.correction.bundle_choice import choose_bundle
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.gates import Gate, rescaling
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
    cached = 0

    def note_cache(_: Any, __: Any, arguments: dict[str, Any]) -> None:
        nonlocal cached
        cache = next((value for value in arguments.values() if isinstance(value, Cache)), None)
        cached = 0 if cache is None else int(cache.get_seq_length())

    def before_response() -> int:
        return (prompt_length or 1) - 1 - cached

    with ExitStack() as stack:
        stack.enter_context(layout.decoder.register_forward_pre_hook(note_cache, with_kwargs=True))
        for gate in gates:
            spared = before_response if gate.scope == "response" else lambda: 0
            stack.enter_context(gate_applied(layout, gate, spared))
        yield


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
