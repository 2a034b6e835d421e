"""What an evaluation was run with, and whether two had the same settings and weights."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
from typing import Any

from lm_eval_tcr.problems.discovery import family_name
from lm_eval_tcr.runs.logs.finding import Evaluation
from lm_eval_tcr.storage.lm_eval_logs import TCR_OUTCOMES

WEIGHT_HASHES = ("weights_sha256", "model_sha", "peft_sha", "delta_sha")
# What config.tcr holds besides the model's settings. Those of generation are read from each task.
_OUTCOMES = (*TCR_OUTCOMES, "generation", "gen_kwargs", "out_of_tokens")
# These change where a run's output goes, or how fast, and not what the model writes.
_INCIDENTAL = {
    *("seed", "data_seed", "num_problems", "trace", "journal", "device"),
    *("batch_size", "max_batch_size", "drafts", "fast_linear", "branch_memory", "parallelize"),
    *("num_concurrent", "max_retries", "timeout", "cache_dir", "gpu_memory_utilization"),
    *("tensor_parallel_size", "data_parallel_size"),
    *_OUTCOMES,
}
# These are recorded for every mode, but `base` and `dola` make no use of them.
_CORRECTION_SETTINGS = ("heads", "skipped_heads", "selector", "tau", "combine")
# The arguments of lm-eval's `hf`, which config.tcr has held since it has held `dtype`.
_HF_ARGUMENTS = (
    *("backend", "revision", "subfolder", "tokenizer", "truncation", "max_length"),
    *("softmax_dtype", "mixed_precision_dtype", "trust_remote_code", "use_fast_tokenizer"),
    *("add_bos_token", "prefix_token_id", "max_memory_per_gpu", "max_cpu_memory"),
    *("offload_folder", "peft", "delta", "autogptq", "gptqmodel", "gguf_file"),
    *("think_end_token", "enable_thinking", "chat_template_args"),
)
_SECRET = re.compile(r"(^|_)(token|key|password|secret|headers?)$")


def settings_of(evaluation: Evaluation, task: str) -> dict[str, Any]:
    """All that is recorded of how the task was asked and answered, except seeds and secrets."""
    results, config = evaluation.results, evaluation.config
    task_config = results.task_config(task)
    is_chat = results.chat_template is not None or results.chat_template_sha
    settings = {"model": config.model} | config.model_args | config.tcr
    settings |= task_config.generation_kwargs
    settings |= {
        "chat_template_sha": results.chat_template_sha or None,
        "system_instruction_sha": results.system_instruction_sha or None,
        # `simple_evaluate` turns it on by default, but it only acts through a chat template.
        "fewshot_as_multiturn": (is_chat and results.fewshot_as_multiturn) or None,
        **{name: getattr(config, name) or None for name in WEIGHT_HASHES},
        "dtype": config.model_dtype or settings.get("dtype"),
        "num_fewshot": results.num_fewshot.get(task),
        "split": task_config.metadata.get("split"),
        "task version": results.versions.get(task),
        # What skip_basic did to this task counts, and not whether it was given.
        "skip_basic": None,
        "skipped_heads": (config.tcr.get("skipped_heads") or {}).get(family_name(task)),
    }
    is_plain = settings.get("mode") in ("base", "dola")
    hidden = _INCIDENTAL.union(_CORRECTION_SETTINGS if is_plain else ())
    return {
        name: value
        for name, value in settings.items()
        if value is not None and name not in hidden and not _is_secret(name)
    }


def _is_secret(name: str) -> bool:
    return bool(_SECRET.search(name)) and name not in ("think_end_token", "add_bos_token")


def own_rule(settings: Mapping[str, Any], family: str | None) -> str | None:
    """What corrects the problems of this family, if it is ours and not the paper's vote."""
    if settings.get("mode") not in ("tcr", "tcr-gold"):
        return None
    if settings.get("combine") == "focus":
        return "focus"
    if settings.get("combine") == "abstaining":
        return "an abstaining selector"
    families = filter(None, settings.get("scaled_families", "").split("+"))
    is_scaled = "scales" in settings and (
        settings.get("combine") == "rescale" or family in families
    )
    return "learned scales" if is_scaled else None


def seeds_of(evaluation: Evaluation, task: str) -> str:
    config, task_config = evaluation.config, evaluation.results.task_config(task)
    seeds = [config.random_seed, config.numpy_seed, config.torch_seed, config.fewshot_seed]
    seeds += [config.model_args.get("seed")]
    if "seed" in config.tcr and "data_seed" in task_config.metadata:
        seeds = [config.tcr["seed"]]  # No other bears on `tcr-hf` in one of our tasks.
    seeds += [task_config.generation_kwargs.get("seed"), task_config.metadata.get("data_seed")]
    return repr(seeds)


def unrecorded(evaluations: Iterable[Evaluation]) -> set[str]:
    """The settings that one of these evaluations may have had without recording them."""
    names = set(WEIGHT_HASHES)
    for config in (evaluation.config for evaluation in evaluations):
        # lm-eval logs no arguments for a model that it is handed as an object.
        if config.tcr and "dtype" not in config.tcr and not config.model_args:
            names.update(_HF_ARGUMENTS)
    return names


def differences(
    first: dict[str, Any], second: dict[str, Any], optional: Collection[str] = ()
) -> list[str]:
    """A setting in `optional` can differ only if both sides have it."""
    return [
        f"{name}: {first.get(name)!s:.60} and {second.get(name)!s:.60}"
        for name in first | second
        if first.get(name) != second.get(name)
        if name not in optional or (name in first and name in second)
    ]


def weights_conflict(evaluations: list[Evaluation]) -> str | None:
    """What shows that two of them had different weights. A path can't, as after retraining.

    `hf` and `tcr-hf` record `weights_sha256`, and the other hashes are commits on the hub.
    `config.tcr.run` tells only between evaluations with equal settings and seeds.
    """
    for pair in combinations(evaluations, 2):
        for name in WEIGHT_HASHES:
            first, second = (getattr(evaluation.config, name) for evaluation in pair)
            if first and second and first != second:
                return f"{name}: {first!s:.12} and {second!s:.12}"
        first, second = (evaluation.config.tcr.get("run") for evaluation in pair)
        if first and second and first != second and _run_inputs(pair[0]) == _run_inputs(pair[1]):
            return (
                f"config.tcr.run: {first!s:.12} and {second!s:.12} under the same settings, so the "
                "weights, or the model's config, tokenizer or a plug-in, changed"
            )
    return None


def weights_known(evaluations: list[Evaluation]) -> bool:
    """Whether each is shown to have had the weights of every other."""
    return all(
        any(mark and mark == other for mark, other in zip(first, second, strict=True))
        for first, second in combinations(map(_weight_marks, evaluations), 2)
    )


def _weight_marks(evaluation: Evaluation) -> list[Any]:
    """Any of these identifies the weights. A local folder has no commit on the hub."""
    config = evaluation.config
    parts = ["model", *(name for name in ("peft", "delta") if config.model_args.get(name))]
    commits = [getattr(config, f"{part}_sha") for part in parts]
    return [config.weights_sha256, config.tcr.get("run"), all(commits) and commits]


def _run_inputs(evaluation: Evaluation) -> list[Any]:
    """What bears on the hash `config.tcr.run`, besides the model."""
    config = evaluation.config
    inputs = {name: value for name, value in config.model_args.items() if name not in _INCIDENTAL}
    inputs |= config.tcr
    for name in (*_OUTCOMES, "skip_basic", "skipped_heads", "dtype"):
        inputs.pop(name, None)
    return [inputs, config.model_dtype, evaluation.results.transformers_version]
