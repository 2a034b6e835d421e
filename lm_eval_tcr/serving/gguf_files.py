"""GGUF files for llama.cpp: adapters for any model, and the model itself if it is like SmolLM2."""

import json
from pathlib import Path
from typing import Any

import gguf

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.serving.adapters import Adapter

_LLAMA = gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.LLAMA]


def architecture_of(path: Path) -> str:
    """llama.cpp loads an adapter only if it names the same architecture as the model's file."""
    try:
        fields = gguf.GGUFReader(path).fields
        architecture = fields[gguf.Keys.General.ARCHITECTURE].contents()
    except (OSError, ValueError, KeyError, IndexError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a model in GGUF"
        raise TcrError(f"--gguf-base {path} can't be read: {cause}.") from None
    if gguf.Keys.Adapter.TYPE in fields:
        raise TcrError(f"--gguf-base {path} is an adapter. Give the model's own file.")
    return architecture


def write_adapter(path: Path, adapter: Adapter, architecture: str) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, adapter.rank)
    for layer, pair in adapter.matrices.items():
        name = gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.ATTN_OUT].format(bid=layer)
        for side, matrix in zip("ab", pair, strict=True):
            writer.add_tensor(f"{name}.weight.lora_{side}", matrix.contiguous().numpy())
    _finish(writer)


def write_model(path: Path, model: Any, tokenizer: Any) -> str:
    """In float32. Returns its architecture."""
    config = model.config
    if not _is_like_smollm(config, tokenizer):
        raise TcrError(
            "--gguf converts only models that are built like SmolLM2. Convert this one with "
            "llama.cpp's convert_hf_to_gguf.py, and give the result as --gguf-base."
        )
    writer = gguf.GGUFWriter(path, _LLAMA)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_vocabulary(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().cpu().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head, and llama.cpp rotates neighbours.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            weight = weight.reshape(parameter.shape)
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), weight.numpy())
    _finish(writer)
    return _LLAMA


def _is_like_smollm(config: Any, tokenizer: Any) -> bool:
    if config.model_type != "llama" or not tokenizer.is_fast:
        return False
    cutting = json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {}
    return (
        [step["type"] for step in cutting.get("pretokenizers", [cutting]) if step]
        in (["Digits", "ByteLevel"], ["ByteLevel"])
        and config.rope_parameters["rope_type"] == "default"
        and config.hidden_act == "silu"
        and not (config.attention_bias or config.mlp_bias)
    )


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, size: int) -> None:
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    texts = {token: text for text, token in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL) | {
        token: gguf.TokenType.CONTROL if entry.special else gguf.TokenType.USER_DEFINED
        for token, entry in tokenizer.added_tokens_decoder.items()
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "pretokenizers" in backend["pre_tokenizer"] else "gpt-2")
    writer.add_token_list([texts.get(token, f"[PAD{token}]") for token in range(size)])
    writer.add_token_types([kinds.get(token, gguf.TokenType.UNUSED) for token in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in backend["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
