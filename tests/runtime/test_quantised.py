"""What quantised back ends do, acted out on a plain model."""

import pytest
import torch

from lm_eval_tcr import TcrError
from lm_eval_tcr.runtime.fingerprint import weights_digest
from lm_eval_tcr.runtime.memory import frozen_weights


def test_the_digest_of_a_quantised_model_leaves_it_packed(llama):
    llama.is_quantized = True
    llama.lm_head.register_state_dict_pre_hook(lambda *_: pytest.fail("It was unpacked."))
    before = weights_digest(llama)
    llama.model.layers[2].mlp.up_proj.weight.data[7, 3] += 1e-6
    assert weights_digest(llama) != before


def test_a_kernel_that_passes_no_gradient_is_refused(llama):
    library = torch.library.Library("packed", "DEF")
    library.define("double(Tensor inputs) -> Tensor")
    library.impl("double", lambda inputs: 2 * inputs.detach(), "CPU")
    scale = torch.ones(2, requires_grad=True)
    for _ in range(2):
        with pytest.raises(TcrError, match="kernel packed::double"), frozen_weights(llama, ""):
            (scale + torch.ops.packed.double(scale)).sum().backward()
