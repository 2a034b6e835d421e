"""How the paper asked each of its models: Listing 1, and appendices G.3, G.7 and G.9."""

from dataclasses import dataclass, field, replace

SEEDS = (0, 1, 2)
PROBLEMS = 100
FIGURE_8_FAMILIES = ("parity_nl", "moas", "mdm", "objc")
_TABLE_2 = {"parity_nl": 50, "mdm": 6, "llc": 6, "clf": 30, "moas": 50, "objc": 30, "nums": 10}
_TABLE_4 = _TABLE_2 | {"llc": 10, "nums": 20}


@dataclass(frozen=True)
class Protocol:
    """`hops` and `error_hops` are by family, for Tables 2 and 4.

    Every protocol uses the chat template, with the demonstrations in the user's one turn.
    """

    model: str
    hops: dict[str, int]
    system: str = ""
    # What `generate` would take from the model's config, were that as the paper found it.
    sampling: dict[str, float] = field(default_factory=dict)
    generation: dict[str, float | list[int]] = field(default_factory=dict)
    model_args: dict[str, bool | str] = field(default_factory=dict)
    error_hops: dict[str, int] = field(default_factory=dict)
    tau: float = 0.3
    # G.9 has one head for each family, in place of a selector.
    heads: dict[str, str] = field(default_factory=dict)
    # How many heads G.1 and G.7 choose among.
    candidates: int = 8


_QWEN_ENDS = [151645, 151643]
# Listing 1 gives these two no top_k, which leaves the default of transformers.
_PHI_AND_LLAMA = {"temperature": 0.6, "top_p": 0.9, "top_k": 50}
_QWEN_2_5 = Protocol(
    "Qwen/Qwen2.5-7B-Instruct",
    _TABLE_2,
    "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
    {"repetition_penalty": 1.05, "eos_token_id": _QWEN_ENDS},
    error_hops=_TABLE_4,
)
# Each but the last is also the name of the bundle that ships with the paper's heads.
PROTOCOLS = {
    "qwen2.5-7b": _QWEN_2_5,
    "phi-3-mini": Protocol(
        "microsoft/Phi-3-mini-4k-instruct",
        _TABLE_2,
        "You are a helpful AI assistant.",
        _PHI_AND_LLAMA,
        {"repetition_penalty": 1.0, "eos_token_id": [32000, 32001, 32007]},
        error_hops=_TABLE_4,
        candidates=9,
    ),
    "llama-3-8b": Protocol(
        "meta-llama/Meta-Llama-3-8B-Instruct",
        _TABLE_2 | {"objc": 40},
        "Be a helpful assistant.",
        _PHI_AND_LLAMA,
        {"repetition_penalty": 1.0, "eos_token_id": [128001, 128009]},
        error_hops=_TABLE_4,
        candidates=10,
    ),
    "qwen3-8b": Protocol(
        "Qwen/Qwen3-8B",
        _TABLE_2 | {"mdm": 8, "objc": 40, "nums": 20},
        sampling={"temperature": 0.6, "top_p": 0.95, "top_k": 20},
        generation={"repetition_penalty": 1.0, "eos_token_id": _QWEN_ENDS},
        model_args={"enable_thinking": False},
        error_hops=_TABLE_4,
        candidates=9,
    ),
    "qwen2.5-14b": replace(
        _QWEN_2_5,
        model="Qwen/Qwen2.5-14B-Instruct",
        hops=_TABLE_2 | {"parity_nl": 70, "mdm": 8, "nums": 20},
        error_hops={},
        candidates=10,
    ),
    "r1-qwen-7b": Protocol(
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B",
        {"parity_nl": 50, "moas": 50, "objc": 30},
        # The paper names no budget. This is over four times its mean length of a response.
        generation={"max_gen_toks": 8192},
        model_args={"think_end_token": "</think>"},
        tau=0.4,
        heads={"parity_nl": "0:7", "moas": "0:6", "objc": "4:8"},
    ),
}


def protocol_named_by(model: str) -> str | None:
    return {protocol.model.lower(): name for name, protocol in PROTOCOLS.items()}.get(model.lower())
