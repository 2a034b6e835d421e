"""The commands that take an export to a running server, and an evaluation through it."""

import shlex

from lm_eval_tcr.serving.adapters import SCALES_ADAPTER, knockout_name
from lm_eval_tcr.serving.export import Export

MAX_LOGPROBS = 1000
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_TOKENS_IN_A_SLOT = 4096


def llama_server_command(export: Export, port: int = 8080) -> list[str]:
    """A slot keeps one adapter's KV cache, so each adapter that may be asked gets its own."""
    files = [str(export.folder / f"{knockout_name(head)}.gguf") for head in export.rule.heads]
    slots = 1 + len(export.rule.gated_heads(None))
    return [
        *("llama-server", "--model", str(export.gguf), "--port", str(port)),
        *("--parallel", str(slots), "--ctx-size", str(slots * _TOKENS_IN_A_SLOT)),
        *("--cache-ram", "0", "--lora", ",".join(files)),
    ]


def vllm_command(export: Export) -> list[str]:
    names = [knockout_name(head) for head in export.rule.heads]
    rank = next((rank for rank in _VLLM_RANKS if rank >= export.rank), export.rank)
    return [
        *("vllm", "serve", export.model, "--host", "127.0.0.1", "--port", "8080"),
        *("--enable-prefix-caching", "--max-logprobs", str(MAX_LOGPROBS), "--enable-lora"),
        *("--max-lora-rank", str(rank), "--max-loras", str(len(names)), "--lora-modules"),
        *(f"{name}={export.folder / name}" for name in names),
    ]


def instructions(export: Export) -> str:
    """As Markdown."""
    rule = export.rule
    arguments = f"base_url=http://127.0.0.1:8080,bundle={export.folder}"
    evaluation = ["lm_eval", "--model", "tcr-server", "--tasks", "objc_4", "--model_args"]
    paragraphs = [
        f"# Knockouts of {export.model}",
        "Each `knockout-LAYER-HEAD` is a peft adapter that switches one head off at every token. "
        f"This folder is also a bundle for the paper's vote. It triggers {rule.trigger_summary()}, "
        f"and {rule.summary()}.",
    ]
    if gap := export.scales_gap:
        paragraphs.append(
            f"`{SCALES_ADAPTER}` is not `combine=rescale`: it also scales the prompt, and has no "
            f"trigger. In {gap.solutions} worked solutions of {gap.tokens} tokens in all, its "
            f"likeliest token differs from that of the rule's scales at {gap.different}. Those "
            f"differ from the plain model's at {gap.changed}."
        )
    if export.gguf:
        paragraphs += ["Start llama.cpp's server:", _shown(llama_server_command(export))]
    else:
        paragraphs.append("For llama.cpp's server, export again with --gguf or --gguf-base FILE.")
    paragraphs += [f"{'Or start' if export.gguf else 'Start'} vLLM:", _shown(vllm_command(export))]
    paragraphs += ["Then evaluate:", _shown([*evaluation, arguments])]
    return "\n\n".join(paragraphs) + "\n"


def _shown(command: list[str]) -> str:
    return f"    {shlex.join(command)}"
