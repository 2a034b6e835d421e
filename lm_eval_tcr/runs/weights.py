"""Whether two evaluations had the same weights. A path can't tell, as after retraining."""

from itertools import combinations
from typing import Any

from lm_eval_tcr.runs.evaluations import COUNTS, HASHES, INCIDENTAL, WEIGHTS, Evaluation

UNKNOWN_WEIGHTS = (
    "{task} is pooled from {count} evaluations, and nothing recorded shows that they had the same "
    "weights. If the model changed between them, give each its own folder."
)


def weights_conflict(evaluations: list[Evaluation]) -> str | None:
    """What shows that two of them had other weights, if anything does."""
    for first, second in combinations(evaluations, 2):
        configs = first.get("config"), second.get("config")
        for name in HASHES:
            ours, theirs = (config.get(name) for config in configs)
            if ours and theirs and ours != theirs:
                return f"{name}: {ours!s:.12} and {theirs!s:.12}"
        ours, theirs = _run_hash(first), _run_hash(second)
        if ours and theirs and ours != theirs and _hashed(first) == _hashed(second):
            return (
                f"config.tcr.run: {ours!s:.12} and {theirs!s:.12} under the same settings, so the "
                "weights, or the model's config, tokenizer or a plug-in, changed"
            )
    return None


def weights_known(evaluations: list[Evaluation]) -> bool:
    """Whether each is shown to have had the weights of every other."""
    return all(
        any(mark(first) and mark(first) == mark(second) for mark in (_sha256, _run_hash, _commits))
        for first, second in combinations(evaluations, 2)
    )


def _sha256(evaluation: Evaluation) -> Any:
    return evaluation.get("config").get(WEIGHTS)


def _run_hash(evaluation: Evaluation) -> Any:
    return evaluation.get("config", "tcr").get("run")


def _commits(evaluation: Evaluation) -> list[Any] | None:
    """The hub's commits of the model and its adapter. A local folder has none."""
    parts = ["model", *(name for name in ("peft", "delta") if evaluation.model_args.get(name))]
    commits = [evaluation.get("config").get(f"{part}_sha") for part in parts]
    return commits if all(commits) else None


def _hashed(evaluation: Evaluation) -> list[Any]:
    """What bears on `config.tcr.run` besides the model."""
    settings = evaluation.get("config", "tcr")
    return [
        {k: v for k, v in settings.items() if k not in (*COUNTS, "version", "skip_basic")},
        {k: v for k, v in evaluation.model_args.items() if k not in (*INCIDENTAL, *settings)},
        evaluation.get("config").get("model_dtype"),
        evaluation.results.get("transformers_version"),
    ]
