from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.training.adapters import attention_lora


def test_the_output_projection_is_adapted_whatever_its_name(llama):
    backbone, attention = Backbone(llama), llama.model.layers[0].self_attn
    attention.dense = attention.o_proj
    del attention.o_proj
    assert attention_lora(backbone).target_modules == {"q_proj", "k_proj", "v_proj", "dense"}
