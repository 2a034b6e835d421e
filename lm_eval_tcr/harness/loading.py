"""Loads a model as `hf` does, but picks a device and a dtype, and refuses mistakes early."""

import logging
import os
import re
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from lm_eval_tcr.correction.rule_decoder import check_against_config
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.errors import TcrError, first_line
from lm_eval_tcr.harness import model_arguments
from lm_eval_tcr.runtime.architecture import check_architecture
from lm_eval_tcr.runtime.distributed import close_process_group_at_exit

logger = logging.getLogger(__name__)

# lm-eval's command says `cuda:0` when the user said nothing.
UNSET_DEVICES = (None, "auto", "cuda", "cuda:0")


class CheckedHFLM(HFLM):
    """Fetches no weights of a model that can't be corrected with these `settings`."""

    def __init__(
        self,
        pretrained: Any,
        settings: Settings,
        /,
        device: Any = None,
        dtype: Any = None,
        **arguments: Any,
    ) -> None:
        model_arguments.check_names(arguments)
        model_arguments.check_values(arguments | {"dtype": dtype})
        self._settings, self.hf_arguments = settings, arguments
        if isinstance(pretrained, str | os.PathLike):
            pretrained, device = os.fspath(pretrained), _existing_device(device)
            dtype = _usable_dtype(dtype, device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and device == "cpu":
            # Without this, accelerate leaves processes on CPUs unaware of each other.
            os.environ["ACCELERATE_USE_CPU"] = "true"
        close_process_group_at_exit()
        try:
            super().__init__(pretrained, device=device, dtype=dtype, **arguments)
        except TypeError as error:
            unexpected = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if unexpected and unexpected[1] in arguments:
                raise model_arguments.unknown_name(unexpected[1]) from None
            raise
        if hasattr(self, "accelerator"):
            # `hf` does this only where it sees several GPUs, and with the rank within one machine.
            self._rank = self.accelerator.process_index
            self._world_size = self.accelerator.num_processes

    def _get_config(self, pretrained: str, **arguments: Any) -> None:
        """The last moment before the weights are fetched."""
        try:
            super()._get_config(pretrained, **arguments)
        except (OSError, ValueError) as error:
            cause = first_line(error)
            raise TcrError(f"The model {pretrained} can't be loaded: {cause}") from error
        model_arguments.check_names(self.hf_arguments, self._config)
        layout = check_architecture(self._config, bool(arguments.get("trust_remote_code")))
        is_fine_tune = any(map(self.hf_arguments.get, ("peft", "delta")))
        config = self._config.get_text_config()
        # Otherwise the config doesn't tell the heads, and they are checked once it is loaded.
        if layout is None or layout.is_as_configured:
            check_against_config(self._settings, pretrained, config, is_fine_tune)


def _existing_device(asked: str | None) -> str:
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


def _usable_dtype(asked: Any, device: str) -> Any:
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
