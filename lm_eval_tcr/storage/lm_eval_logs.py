"""The parts that we read of lm-eval's results file and sample logs.

Any version of lm-eval, any back end or a user's script may have written them. So an optional field
that has an unexpected shape counts as missing, and is no error.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.records import Place, json_values

# The fields of `config.tcr` that say what came of a run, and not how to make it.
TCR_OUTCOMES = (
    *("version", "run", "engine", "responses", "tokens", "triggers", "changed", "stood_aside"),
    *("entropy_error", "undecided"),
)

UNFILTERED = "none"


def _as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _as_arguments(value: Any) -> Any:
    """lm-eval logs model arguments as they were given, which may be as `name=value,name=value`."""
    if not isinstance(value, str):
        return value
    pairs = (item.strip().split("=", 1) for item in value.split(",") if "=" in item)
    return {name: _as_literal(text) for name, text in pairs}


def _as_literal(text: str) -> Any:
    with suppress(ValueError):
        if isinstance(value := json.loads(text.lower()), int | float):
            return value
    return text


# With this, one task's odd entry doesn't cost the other tasks theirs.
_OrEmpty = BeforeValidator(_as_object)
_Fields = Annotated[dict[str, Any], _OrEmpty]


class _Lenient(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    @field_validator("*", mode="wrap")
    @classmethod
    def _default_if_odd(
        cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        try:
            return validate(value)
        except ValidationError:
            if (field := cls.model_fields[str(info.field_name)]).is_required():
                raise
            return field.get_default(call_default_factory=True)


class TaskConfig(_Lenient):
    generation_kwargs: _Fields = Field(default_factory=dict)
    metadata: _Fields = Field(default_factory=dict)
    metric_list: list[_Fields] = Field(default_factory=list)


class ProblemCount(_Lenient):
    effective: int | None = None


class RunConfig(_Lenient):
    model: Any = None
    model_args: Annotated[dict[str, Any], BeforeValidator(_as_arguments)] = Field(
        default_factory=dict
    )
    model_dtype: Any = None
    use_cache: Any = None
    # What `tcr-hf` records: its settings, and the counts of its responses.
    tcr: _Fields = Field(default_factory=dict)
    random_seed: Any = None
    numpy_seed: Any = None
    torch_seed: Any = None
    fewshot_seed: Any = None
    # A hash of the weights, and the hub's commits of the model and its adapters.
    weights_sha256: Any = None
    model_sha: Any = None
    peft_sha: Any = None
    delta_sha: Any = None


class ResultsFile(_Lenient):
    """`results_DATE.json`. Each dict is keyed by task."""

    # A task's totals are keyed by "METRIC,FILTER".
    totals: dict[str, _Fields] = Field(default_factory=dict, alias="results")
    configs: dict[str, Annotated[TaskConfig, _OrEmpty]] = Field(default_factory=dict)
    versions: _Fields = Field(default_factory=dict)
    num_fewshot: _Fields = Field(default_factory=dict, alias="n-shot")
    problem_counts: dict[str, Annotated[ProblemCount, _OrEmpty]] = Field(
        default_factory=dict, alias="n-samples"
    )
    higher_is_better: dict[str, _Fields] = Field(default_factory=dict)
    config: RunConfig = Field(default_factory=RunConfig)
    # None if no chat template was applied, and empty if a server applied it.
    chat_template: Any = None
    chat_template_sha: Any = None
    system_instruction_sha: Any = None
    fewshot_as_multiturn: Any = None
    transformers_version: Any = None

    @classmethod
    def read(cls, path: Path) -> "ResultsFile":
        values = [value for _, value in json_values(path)]
        if len(values) != 1 or "results" not in _as_object(values[0]):
            raise TcrError(f"{path} is empty, or not lm-eval's results. Repeat the run.")
        return cls.model_validate(values[0])

    def task_config(self, task: str) -> TaskConfig:
        return self.configs.get(task) or TaskConfig()


class SampleLine(_Lenient):
    """One problem under one filter, in `samples_TASK_DATE.jsonl`. Its scores are extra fields."""

    model_config = ConfigDict(extra="allow")

    doc: Any
    resps: list[Any]  # by request, and then by repeat
    filtered_resps: list[Any] = Field(default_factory=list)
    filter: str = UNFILTERED
    doc_id: Any = None
    doc_hash: Any = None
    arguments: Any = None
    prompt_hash: Any = None
    target: Any = None
    metrics: list[str] | None = None

    @property
    def doc_fields(self) -> dict[str, Any]:
        return _as_object(self.doc)

    @property
    def extra_fields(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def scores(self) -> dict[str, float]:
        """Early versions of lm-eval don't list the metrics, so there any number is a score."""
        names = self.extra_fields if self.metrics is None else self.metrics
        values = {name: self.extra_fields.get(name) for name in names}
        return {name: float(v) for name, v in values.items() if isinstance(v, int | float)}

    @property
    def texts(self) -> list[str | None]:
        """The response of each repeat. It is None where the model only scored a given text."""
        if len(self.resps) != 1 or not isinstance(self.resps[0], list):
            return []
        return [text if isinstance(text, str) else None for text in self.resps[0]]

    @property
    def prompt(self) -> str:
        """Empty where the back end was sent messages, or nothing is logged."""
        prompt = _first(_first(self.arguments))
        return prompt if isinstance(prompt, str) else ""


def _first(items: Any) -> Any:
    """lm-eval has logged requests, and their arguments, both as lists and as objects."""
    if isinstance(items, dict):
        items = list(items.values())
    return items[0] if isinstance(items, list) and items else None


def is_results(value: Any) -> bool:
    return {"results", "configs"} <= _as_object(value).keys()


def read_sample_lines(path: Path, text: str | None = None) -> Iterator[tuple[Place, SampleLine]]:
    """`text` is the file's content, if the caller has read it."""
    for number, value in json_values(path, text):
        for item, fields in enumerate(value if isinstance(value, list) else [value], 1):
            if is_results(fields):
                raise TcrError(
                    f"{path} holds lm-eval's totals under another name. Name its "
                    "samples_*.jsonl, which --log_samples writes, or their folder."
                )
            try:
                line = SampleLine.model_validate(fields)
            except ValidationError:
                raise TcrError(
                    f"{path}, line {number}: not one of lm-eval's samples, with doc and resps."
                ) from None
            yield Place(path, number, item), line
