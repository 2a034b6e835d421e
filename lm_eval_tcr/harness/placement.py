"""Where a model is put, and in which dtype, when the user has not said."""

import logging
from typing import Any

import torch

from lm_eval_tcr.errors import TcrError

logger = logging.getLogger(__name__)

# lm-eval's command says `cuda:0` when the user said nothing.
UNSET_DEVICES = (None, "auto", "cuda", "cuda:0")


def existing_device(asked: str | None) -> str:
    if asked in UNSET_DEVICES:
        if torch.cuda.is_available():
            return "cuda" if asked in (None, "auto") else str(asked)
        return "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.empty(0, device=asked)
    except (RuntimeError, AssertionError, ImportError, TypeError):
        raise TcrError(
            f"The device {asked!r} doesn't exist here. Leave --device out, and one is picked."
        ) from None
    return str(asked)


def usable_dtype(asked: Any, device: str) -> Any:
    if asked is not None:
        return asked
    if device != "cpu" or has_fast_bfloat16():
        return "auto"
    logger.warning(
        "This CPU has no fast bfloat16, so the model is loaded in float32, which is "
        "several times as fast here. Pass dtype=auto for the checkpoint's own."
    )
    return "float32"


def has_fast_bfloat16() -> bool:
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, check, bool)() for check in checks)
