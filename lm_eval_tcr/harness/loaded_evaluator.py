"""Runs lm-eval many times on a model that is loaded once."""

import gc
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
from lm_eval.result_schema import EvalResults

from lm_eval_tcr.corrected_model import CorrectedModel
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import saving
from lm_eval_tcr.harness.command import MODEL_NAME
from lm_eval_tcr.harness.model import TcrLM
from lm_eval_tcr.harness.progress import Progress
from lm_eval_tcr.harness.registration import register
from lm_eval_tcr.harness.requests import Job
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.storage.reproductions import DecodingTime
from lm_eval_tcr.storage.traces import Response

_TRACE = "trace.jsonl"
# The arguments of `hf` that act after the weights are loaded.
_AFTER_LOADING = (
    *("add_bos_token", "prefix_token_id", "max_length", "max_batch_size", "softmax_dtype"),
    *("mixed_precision_dtype", "think_end_token", "enable_thinking", "chat_template_args"),
)


@dataclass(frozen=True)
class TaskRequest:
    """One evaluation of one task. `model_args` are the arguments of `tcr-hf` that only it has."""

    task: str
    model_args: dict[str, Any]
    seed: int
    metadata: dict[str, Any]
    journal: Path


class _TimedLM(TcrLM):
    """Times the responses that it decodes, and not those that it takes from the journal."""

    timing = DecodingTime(responses=0, wall=0, cpu=0)

    def _decode(self, jobs: list[Job], progress: Progress) -> dict[str, Response]:
        gc.collect()  # An earlier run's KV caches and packed weights are held in cycles.
        wall, cpu = time.perf_counter(), time.process_time()
        responses = super()._decode(jobs, progress)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        self.timing = DecodingTime(responses=len(jobs), wall=wall, cpu=cpu)
        return responses


class LoadedEvaluator:
    """Its arguments are those that all evaluations share. `plain` is the uncorrected model."""

    def __init__(
        self,
        pretrained: str,
        model_args: dict[str, Any],
        style: PromptStyle,
        gen_kwargs: dict[str, Any],
        batch_size: int | str,
    ) -> None:
        register()
        self._pretrained, self._model_args = pretrained, model_args
        self._gen_kwargs, self._batch_size = gen_kwargs, batch_size
        with _only_errors("lm_eval_tcr.correction"):  # Its rule is not that of the evaluations.
            self.plain = TcrLM(pretrained, journal=False, **self._arguments({"mode": "base"}))
        self.style = replace(style, chat_template_args=self.plain.chat_template_args)
        self._commit = loaded_commit(pretrained, self.plain.revision, model_args)

    @property
    def device_name(self) -> str:
        device = self.plain.device
        if device.type == "cuda":
            return torch.cuda.get_device_name(device)
        return f"{device.type}, {torch.get_num_threads()} threads"

    @property
    def rows_in_a_batch(self) -> int:
        if isinstance(self._batch_size, int):
            return self._batch_size
        return self.plain.max_batch_size or 64

    def resolved_settings(self, model_args: dict[str, Any]) -> dict[str, Any]:
        """What `config.tcr` would say of these arguments, once the bundle has filled them in."""
        settings = _only(Settings.names(), self._arguments(model_args))
        with _only_errors("lm_eval_tcr"), self._with_adapter(model_args.get("peft")) as model:
            return CorrectedModel(model, self.plain.tokenizer, **settings).settings

    def decode(
        self, request: TaskRequest, problems: Sequence[int]
    ) -> tuple[dict[str, Any], DecodingTime]:
        """Leaves the responses to these problems in the journal, and returns their scores."""
        results, lm = self._evaluate(request, None, samples={request.task: list(problems)})
        return results["results"][request.task], lm.timing

    def write_logs(
        self, request: TaskRequest, folder: Path, earlier_seconds: float
    ) -> DecodingTime:
        """Writes what `lm_eval --log_samples` would. It decodes only what the journal lacks."""
        from lm_eval.loggers import EvaluationTracker

        count, style = request.metadata["num_problems"], self.style
        with _only_errors("lm_eval_tcr.harness"):
            results, lm = self._evaluate(request, folder / _TRACE, limit=count)
        arguments = {"pretrained": self._pretrained} | self._arguments(request.model_args)
        arguments |= {"seed": request.seed, "trace": _TRACE}
        results["config"] |= {
            "model": MODEL_NAME,
            "model_args": arguments,
            "model_revision": self.plain.revision,
            "model_sha": self._commit,
            "batch_size": self._batch_size,
            "limit": count,
            "gen_kwargs": self._generation(request),
            "torch_seed": request.seed,
        }
        results["config"]["tcr"]["gen_kwargs"] = self._generation(request)
        results["date"] = time.time()
        results |= {f"{name}_version": version(name) for name in ("transformers", "lm_eval")}
        tracker = EvaluationTracker(output_path=str(folder / "results.json"))
        template = lm.chat_template(True) if style.chat else None
        tracker.general_config_tracker.log_experiment_args(
            MODEL_NAME, arguments, style.system or None, template, style.chat and style.multiturn
        )
        tracker.general_config_tracker.start_time -= earlier_seconds + lm.timing.wall
        saving.watch(tracker, results)
        samples = results.pop("samples")
        try:
            tracker.save_results_aggregated(results, samples)
            tracker.save_results_samples(request.task, samples[request.task])
        except TcrError:
            raise TcrError(
                f"lm-eval could not write its logs in {folder}. If the disk is full, make room and "
                "run the command again: the responses are kept."
            ) from None
        return lm.timing

    def _evaluate(
        self, request: TaskRequest, trace: Path | None, **selection: Any
    ) -> tuple[EvalResults, _TimedLM]:
        # Not `simple_evaluate`, which gives a result only to the first process of a launch.
        from lm_eval.evaluator import evaluate
        from lm_eval.tasks import TaskManager

        style = self.style
        task = {
            "task": request.task,
            "generation_kwargs": self._generation(request),
            "num_fewshot": 0 if request.task == BIG_GSM else style.demonstrations,
        }
        tasks = TaskManager(include_defaults=False, metadata=request.metadata).load([task])
        arguments = _only([*Settings.names(), *_AFTER_LOADING], self._arguments(request.model_args))
        with self._with_adapter(request.model_args.get("peft")) as model:
            # The caller says once what these loggers would say for every evaluation.
            with _only_errors("lm_eval"), _only_errors("lm_eval_tcr"):
                lm = _TimedLM(
                    model,
                    tokenizer=self.plain.tokenizer,
                    batch_size=self._batch_size,
                    seed=request.seed,
                    journal=request.journal,
                    trace=trace,
                    **arguments,
                )
            results: Any = evaluate(
                lm=lm,
                task_dict=tasks,
                system_instruction=style.system or None,
                apply_chat_template=style.chat,
                fewshot_as_multiturn=style.chat and style.multiturn,
                **selection,
            )
            results["config"] = lm.get_model_info()
        return results, lm

    def _arguments(self, model_args: dict[str, Any]) -> dict[str, Any]:
        """The shared arguments with one evaluation's. Other modes would refuse DoLa's layers."""
        arguments = self._model_args | model_args
        if arguments["mode"] != "dola":
            arguments.pop("dola_layers", None)
        return arguments

    def _generation(self, request: TaskRequest) -> dict[str, Any]:
        generation = dict(self._gen_kwargs)
        if request.model_args["mode"] == "dola":
            generation.pop("repetition_penalty", None)  # DoLa's applies only where none is given.
        return generation

    @contextmanager
    def _with_adapter(self, adapter: str | None) -> Iterator[Any]:
        if adapter is None:
            yield self.plain.model
            return
        import peft

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`lora_bias=True`")  # It is about merging.
            tuned = peft.PeftModel.from_pretrained(self.plain.model, adapter)
        try:
            yield tuned
        finally:
            tuned.unload()


def loaded_commit(model: str, revision: str, model_args: dict[str, Any]) -> str:
    """The commit that loading took from the hub's cache, which names a folder after it."""
    if Path(model).exists():
        return ""
    config = PurePosixPath(model_args.get("subfolder", ""), "config.json")
    path = huggingface_hub.try_to_load_from_cache(
        model, str(config), model_args.get("cache_dir"), revision
    )
    return Path(path).parents[len(config.parts) - 1].name if isinstance(path, str) else ""


def _only(names: Sequence[str], arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in names}


@contextmanager
def _only_errors(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
