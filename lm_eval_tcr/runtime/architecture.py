"""Whether a model's heads can be gated, told from its config before any weight is fetched."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from lm_eval_tcr.runtime.backbone import Backbone, unsupported


def check_architecture(config: Any, trust_remote_code: bool = False) -> None:
    try:
        # On the meta device a model of any size is built at once, and takes no memory.
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), trust_remote_code=trust_remote_code
            )
    except ValueError as error:
        if "Unrecognized configuration class" in str(error):
            raise unsupported(config.model_type, "it is not a causal language model") from None
        return  # Loading it will name the cause.
    Backbone(model)
