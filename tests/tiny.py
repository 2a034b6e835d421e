"""Tiny random models of each tested architecture. Needs only torch and transformers, 4 or 5."""

import functools
import hashlib
import json

import safetensors.torch
import torch
import transformers

VOCABULARY = 512
BOS, EOS = 0, 1
WINDOW = 12
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 8.0,
    },
    "phi3": {"sliding_window": WINDOW, "num_key_value_heads": 4},
}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_RECURRENT = {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_SPARSE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
# These get the tests of tests/runtime/test_architectures.py alone.
FURTHER_ARCHITECTURES = {
    "mistral": {"sliding_window": WINDOW},
    "mixtral": _EXPERTS,
    "gemma3_text": {"head_dim": 8, "query_pre_attn_scalar": 8, **_WINDOWS},
    "olmo2": {},
    "olmo3": _WINDOWS,
    "smollm3": {"no_rope_layer_interval": 2},
    "qwen3_moe": _SPARSE,
    "gpt2": {},
    "gpt_neox": {},
    "granite": {"logits_scaling": 0.7, "embedding_multiplier": 1.5, "residual_multiplier": 0.8},
    "cohere": {"logit_scale": 0.7, "tie_word_embeddings": False},
    "gemma4_text": {
        "head_dim": 8,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 4,
        "final_logit_softcapping": 8.0,
        **_WINDOWS,
    },
    "gpt_oss": {"head_dim": 8, **_EXPERTS, **_WINDOWS},
    "llama4_text": {
        "head_dim": 8,
        "intermediate_size_mlp": 48,
        "attention_chunk_size": WINDOW,
        "floor_scale": WINDOW,
        **_EXPERTS,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "v_head_dim": 6,
        "first_k_dense_replace": 2,
        "n_routed_experts": 2,
        "moe_intermediate_size": 16,
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"], 8),
        **dict.fromkeys(["n_group", "topk_group", "num_experts_per_tok"], 1),
    },
    "qwen3_5_text": _RECURRENT,
    "qwen3_next": {"shared_expert_intermediate_size": 16, **_RECURRENT, **_SPARSE},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}
SMALL_REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def randomise(model, seed):
    """By name, so that the weights don't depend on how transformers initialises them."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in sorted(model.named_parameters()):
            if "norm" not in name.lower() and "ln_" not in name:
                spread = 0.5 if "lm_head" in name or "embed" in name else 0.25
                weight.copy_(torch.randn(weight.shape, generator=generator) * spread)
    return model.eval()


def tiny_model(architecture, layers=4, seed=0, **changes):
    shape = _SHAPE | (ARCHITECTURES | FURTHER_ARCHITECTURES).get(architecture, {}) | changes
    if architecture.startswith(("gemma3", "gemma4")):
        shape["tie_word_embeddings"] = False  # See Gemma-2 below.
    config = transformers.AutoConfig.for_model(architecture, num_hidden_layers=layers, **shape)
    attention = "eager" if architecture in ("gemma2", "gpt_oss", "deepseek_v4") else "sdpa"
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    if architecture == "gemma2":
        # Its embeddings are scaled up and tied, so it would only ever repeat the last token.
        with torch.no_grad():
            for name, weight in model.named_parameters():
                weight.fill_(4.0 if "post_" in name else 0.0)
    return randomise(model, seed)


def with_adapter(model):
    import peft

    config = peft.LoraConfig(
        r=2,
        lora_alpha=1,
        lora_dropout=0.5,
        target_modules=["q_proj", "v_proj", "o_proj"],
        task_type="CAUSAL_LM",
    )
    adapted = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in sorted(adapted.named_parameters()):
            if "lora_" in name:
                weight.copy_(torch.randn(weight.shape, generator=generator) * 0.3)
    return adapted.eval()


def bundle_with_scales(folder, scales, tau, /, **changes):
    data = safetensors.torch.save({"scales": scales})
    (folder / "scales.safetensors").write_bytes(data)
    bundle = {
        "format": 1,
        "model": {"name": "tiny", "layers": len(scales), "heads": len(scales[0])},
        "heads": "1:2+0:3",
        "selector": "ranked",
        "tau": 0.9,
        "combine": "rescale",
        "scales": {"tau": tau},
        "sha256": {"scales": hashlib.sha256(data).hexdigest()},
    }
    (folder / "bundle.json").write_text(json.dumps(bundle | changes), encoding="utf-8")
    return folder


def tiny_tokenizer(style="bytes"):
    """A BPE tokenizer trained on the tasks: byte-level, or with SentencePiece's leading space."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    from lm_eval_tcr.problems import families
    from lm_eval_tcr.problems.prompts import plain_prompt

    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer = Tokenizer(models.BPE())
    if style == "bytes":
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, byte_level])
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        lines = pre_tokenizers.Split("\n", "isolated")
        spaces = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([spaces, lines, digits])
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = ["\n", *map(chr, range(33, 127))]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    texts = [
        plain_prompt(family.demonstrations(2), "")
        for family in families().values()
        if family.paper_hops
    ]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template="<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}bot:",
    )


# The pre-tokenizers of these families' own tokenizer.json files differ only in their digits.
_SPLITS = {
    name: r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for name, digits in {"llama3": r"\p{N}{1,3}", "qwen": r"\p{N}"}.items()
}
_CHAT_TEMPLATES = {
    "phi3": "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}",
    "llama2": "{% for m in messages %}{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
    "other": "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}",
}
FAMILY_VOCABULARY = 3000


@functools.cache
def family_tokenizer(family):
    """Cuts text by the rules of `llama3`, `qwen`, or legacy SentencePiece: `phi3` and `llama2`."""
    import tokenizers
    from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

    from lm_eval_tcr.problems import families
    from lm_eval_tcr.problems.prompts import plain_prompt

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    if family in _SPLITS:
        split = pre_tokenizers.Split(tokenizers.Regex(_SPLITS[family]), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        # A normalizer runs on each stretch between special tokens, so each gets a leading space.
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(spaces)
        words = tokenizers.Regex(r"\d|\n|▁?\p{L}+|▁?[^▁\p{L}\d\n]+|▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(words, "isolated")
        back = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(back)
        alphabet = ["\n", *map(chr, range(33, 127))]
    roles = [
        AddedToken(f"<|{name}|>", rstrip=family == "phi3", normalized=False, special=True)
        for name in ("system", "user", "assistant", "end")
    ]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=FAMILY_VOCABULARY,
        special_tokens=["<s>", "</s>", *roles],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    shown = [family.demonstrations(2) for family in families().values() if family.paper_hops]
    texts = [plain_prompt(demos, "") for demos in shown] + [demos[0].solution for demos in shown]
    numbers = [f"{n:03}\n{n % 100:02}" for n in range(1000)]
    tokenizer.train_from_iterator(texts + numbers, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=_CHAT_TEMPLATES.get(family, _CHAT_TEMPLATES["other"]),
    )


def random_focus(layers=4, heads=4):
    from lm_eval_tcr.runtime.focus import TABLE_SHAPE, Focus

    generator = torch.Generator().manual_seed(0)
    biases = 2 * torch.randn(layers, heads, *TABLE_SHAPE, generator=generator)
    return Focus(biases, 0.7 + 0.6 * torch.rand(layers, heads, generator=generator))


def focus_on_the_item(layer, head, layers=4):
    """One head attends to the step's own item alone."""
    from lm_eval_tcr.runtime.focus import OFFSETS, TABLE_SHAPE, Focus, Part

    biases = torch.zeros(layers, 4, *TABLE_SHAPE)
    biases[layer, head, :, Part.ITEM, OFFSETS.index(0)] = 100
    return Focus(biases, torch.ones(layers, 4))


def bundle_with_focus(folder, focus, /, **changes):
    data = safetensors.torch.save({"biases": focus.biases, "scales": focus.scales})
    (folder / "focus.safetensors").write_bytes(data)
    layers, heads = focus.scales.shape
    bundle = {
        "format": 1,
        "model": {"name": "tiny", "layers": layers, "heads": heads},
        "heads": "1:2+0:3",
        "selector": "ranked",
        "combine": "focus",
        "focus": {"families": ["objc"]},
        "sha256": {"focus": hashlib.sha256(data).hexdigest()},
    }
    (folder / "bundle.json").write_text(json.dumps(bundle | changes), encoding="utf-8")
    return folder
