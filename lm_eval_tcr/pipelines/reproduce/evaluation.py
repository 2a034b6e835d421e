"""Runs lm-eval many times on a model that is loaded once."""

import gc
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch

from lm_eval_tcr.corrected_model import CorrectedModel
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import saving
from lm_eval_tcr.harness.model import TcrLM
from lm_eval_tcr.harness.registration import MODEL_NAME, register
from lm_eval_tcr.harness.requests import Job
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.runs.cells import Timing
from lm_eval_tcr.storage.traces import Response

TRACE = "trace.jsonl"
# The arguments of `hf` that act after the weights are loaded.
_AFTER_LOADING = (
    *("add_bos_token", "prefix_token_id", "max_length", "max_batch_size", "softmax_dtype"),
    *("mixed_precision_dtype", "think_end_token", "enable_thinking", "chat_template_args"),
)


@dataclass(frozen=True)
class Order:
    """One evaluation. `arguments` are those of `tcr-hf` that make the method."""

    task: str
    arguments: dict[str, Any]
    seed: int
    metadata: dict[str, Any]
    journal: Path


class _TimedLM(TcrLM):
    timing = Timing()

    def _respond(self, jobs: list[Job], quiet: bool) -> dict[str, Response]:
        known = self._journal.read() if self._journal else {}
        new = sum(job.key not in known for job in jobs)
        if new:
            gc.collect()  # An earlier piece's caches and packed weights are held in cycles.
        wall, processor = time.perf_counter(), time.process_time()
        responses = super()._respond(jobs, quiet or not new)
        if new:
            self.timing = Timing(new, time.perf_counter() - wall, time.process_time() - processor)
        return responses


class Evaluator:
    def __init__(self, settings: ReproduceSettings) -> None:
        register()
        given, self._settings = settings.model_args, settings
        self._decoding = {name: given[name] for name in Settings.names() if name in given}
        self._decoding["guided"] = settings.guided
        self._wrapping = {name: given[name] for name in _AFTER_LOADING if name in given}
        loading = {name: own for name, own in given.items() if name != "dola_layers"}
        self.plain = TcrLM(settings.model, mode="base", journal=False, **loading)
        self.model, self.tokenizer = self.plain.model, self.plain.tokenizer
        self._commit = loaded_commit(settings.model, self.plain.revision, given)

    @property
    def device_name(self) -> str:
        device = self.plain.device
        if device.type == "cuda":
            return torch.cuda.get_device_name(device)
        return f"{device.type}, {torch.get_num_threads()} threads"

    @property
    def batch_size(self) -> int:
        size = self._settings.batch_size
        return (self.plain.max_batch_size or 64) if size == "auto" else size

    def describe(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The settings that these arguments come to, once the bundle has filled them in."""
        with _hushed("lm_eval_tcr"), self._tuned(arguments) as (model, decoding):
            return CorrectedModel(model, self.tokenizer, **decoding).settings

    def run(self, order: Order, problems: Sequence[int]) -> tuple[dict[str, Any], Timing]:
        """Leaves the responses in the journal, and returns the task's scores."""
        results, lm = self._evaluate(order, None, samples={order.task: list(problems)})
        return results["results"][order.task], lm.timing

    def write(self, order: Order, folder: Path, earlier: Timing) -> Timing:
        """Writes what `lm_eval --log_samples` would. The journal has the responses, as a rule."""
        from lm_eval.loggers import EvaluationTracker

        count, settings = order.metadata["num_problems"], self._settings
        with _hushed("lm_eval_tcr.harness"):
            results, lm = self._evaluate(order, folder / TRACE, limit=count)
        arguments = {"pretrained": settings.model} | settings.model_args | self._decoding
        arguments = _for_its_mode(arguments | order.arguments)
        arguments |= {"seed": order.seed, "trace": TRACE}
        results["config"] |= {
            "model": MODEL_NAME,
            "model_args": arguments,
            "model_revision": self.plain.revision,
            "model_sha": self._commit,
            "batch_size": settings.batch_size,
            "limit": count,
            "gen_kwargs": self._generation(order),
            "torch_seed": order.seed,
        }
        results["date"] = time.time()
        results |= {f"{name}_version": version(name) for name in ("transformers", "lm_eval")}
        tracker = EvaluationTracker(output_path=str(folder / "results.json"))
        about, chat = tracker.general_config_tracker, bool(settings.chat)
        template = lm.chat_template(True) if chat else None
        turns = chat and bool(settings.multiturn)
        about.log_experiment_args(MODEL_NAME, arguments, settings.system or None, template, turns)
        about.start_time -= earlier.wall + lm.timing.wall
        saving.watch(tracker, results)
        samples = results.pop("samples")
        try:
            tracker.save_results_aggregated(results, samples)
            tracker.save_results_samples(order.task, samples[order.task])
        except TcrError:
            raise TcrError(
                f"lm-eval could not write its logs in {folder}. If the disk is full, make room and "
                "run the command again: the responses are kept."
            ) from None
        return lm.timing

    def _generation(self, order: Order) -> dict[str, Any]:
        """DoLa has a penalty of its own, which applies where none is given."""
        dropped = "repetition_penalty" if order.arguments["mode"] == "dola" else None
        return {name: own for name, own in self._settings.generation.items() if name != dropped}

    def _evaluate(
        self, order: Order, trace: Path | None, **which: Any
    ) -> tuple[dict[str, Any], _TimedLM]:
        # Not `simple_evaluate`, which gives a result only to the first process of a launch.
        from lm_eval.evaluator import evaluate
        from lm_eval.tasks import TaskManager

        settings = self._settings
        task = {
            "task": order.task,
            "generation_kwargs": self._generation(order),
            "num_fewshot": 0 if order.task == BIG_GSM else settings.demonstrations,
        }
        tasks = TaskManager(include_defaults=False, metadata=order.metadata).load([task])
        with self._tuned(order.arguments) as (model, decoding):
            # The plan and the report say once what these would say for every cell.
            with _hushed("lm_eval"), _hushed("lm_eval_tcr"):
                lm = _TimedLM(
                    model,
                    tokenizer=self.tokenizer,
                    batch_size=settings.batch_size,
                    seed=order.seed,
                    journal=order.journal,
                    trace=trace,
                    **self._wrapping | decoding,
                )
            results: Any = evaluate(
                lm=lm,
                task_dict=tasks,
                system_instruction=settings.system or None,
                apply_chat_template=bool(settings.chat),
                fewshot_as_multiturn=bool(settings.chat and settings.multiturn),
                **which,
            )
            results["config"] = lm.get_model_info()
        return results, lm

    @contextmanager
    def _tuned(self, arguments: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
        """The model with the method's adapter, if it has one, and the settings of decoding."""
        decoding = _for_its_mode(self._decoding | arguments)
        if (adapter := decoding.pop("peft", None)) is None:
            yield self.model, decoding
            return
        import peft

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`lora_bias=True`")  # It is about merging.
            tuned = peft.PeftModel.from_pretrained(self.model, adapter)
        try:
            yield tuned, decoding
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


def _for_its_mode(arguments: dict[str, Any]) -> dict[str, Any]:
    unused = None if arguments["mode"] == "dola" else "dola_layers"
    return {name: own for name, own in arguments.items() if name != unused}


@contextmanager
def _hushed(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
