"""Refuses a mistake in `--model_args` before any weight is fetched."""

import difflib
import inspect
import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedModel

from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.generation import COMMON_NAMES
from lm_eval_tcr.errors import TcrError

_TCR_NAMES = [*Settings.names(), "trace", "journal"]
_HF_NAMES = list(inspect.signature(HFLM.__init__).parameters)
_SPEED_ONLY = ("batch_size", "max_batch_size", "logits_cache", "max_cpu_memory")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_values(arguments: dict[str, Any]) -> None:
    if arguments.get("tp_plan") is not None:
        raise TcrError("tp_plan splits the heads that a gate must see. Use parallelize=True.")
    for name in ("dtype", "softmax_dtype", "mixed_precision_dtype"):
        value = arguments.get(name)
        dtype = vars(torch).get(value) if isinstance(value, str) else value
        if value is not None and dtype not in _DTYPES and (name, value) != ("dtype", "auto"):
            raise TcrError(f"{name}={value} is unknown. Choose from: float32, bfloat16, float16.")
    size = arguments.get("batch_size")
    if size is not None and not re.fullmatch(r"auto(:[0-9.]+)?|0*[1-9][0-9]*", str(size)):
        raise TcrError(f"batch_size={size!r} must be auto, or a whole number from 1 up.")
    if arguments.get("enable_thinking") and arguments.get("think_end_token") is None:
        raise TcrError("enable_thinking=true needs think_end_token, such as '</think>'.")


def check_names(arguments: dict[str, Any], config: Any = None) -> None:
    """`hf` hands what it doesn't know to transformers, so only a near miss is surely a mistake.

    A short name can be told from a field of the model's config only once that is known.
    """
    documented = set(re.findall(r"(\w+) ?\(`", PreTrainedModel.from_pretrained.__doc__ or ""))
    for name in arguments.keys() - {*_HF_NAMES, *documented}:
        if hasattr(config, name):
            continue
        near = _near(name, _TCR_NAMES, 0.8 if config is None else 0.65)
        if config is not None:
            near = near or _near(name, [*_HF_NAMES, *COMMON_NAMES], 0.8)
        if near or name.startswith("load_in_"):
            raise unknown_name(name)


def _near(name: str, names: Sequence[str], cutoff: float) -> list[str]:
    return difflib.get_close_matches(name, names, n=1, cutoff=cutoff)


def worth_recording(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of `hf`'s own arguments that bear on the text. Others may be secrets, as `token` is."""
    recorded = {}
    for name, value in arguments.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, torch.dtype):
            value = str(value).removeprefix("torch.")
        is_plain = isinstance(value, str | int | float | dict)
        if is_plain and name in _HF_NAMES and name not in _SPEED_ONLY:
            recorded[name] = value
    return recorded


def unknown_name(name: str) -> TcrError:
    if meant := _near(name, COMMON_NAMES, 0.85):
        return TcrError(f"`{meant[0]}` is a generation setting. Move it to --gen_kwargs.")
    if name.startswith("load_in_"):
        return TcrError(
            f"transformers does not take `{name}`. Give a checkpoint that was saved quantised."
        )
    return Settings.unknown(name, [*_TCR_NAMES, *_HF_NAMES])
