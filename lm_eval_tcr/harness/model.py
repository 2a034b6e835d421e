"""`--model tcr-hf`: lm-eval's `hf`, with generation handed to this package's decoder."""

import logging
import os
import re
from collections import Counter
from importlib.metadata import version
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from lm_eval_tcr.corrected_model import CorrectedModel
from lm_eval_tcr.correction.bundle_choice import possible_bundles
from lm_eval_tcr.correction.plugins import check_parts
from lm_eval_tcr.correction.record import EarlierRun, generation_record
from lm_eval_tcr.correction.resolve import resolve
from lm_eval_tcr.correction.selectors import trained_selector
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.dola import candidate_layers
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import model_arguments, response_cache
from lm_eval_tcr.harness.evaluation import WEIGHTS
from lm_eval_tcr.harness.identity import identity_of
from lm_eval_tcr.harness.journal import Journal, journal_root
from lm_eval_tcr.harness.placement import UNSET_DEVICES, existing_device, usable_dtype
from lm_eval_tcr.harness.progress import Progress
from lm_eval_tcr.harness.requests import Job, make_jobs, scored_text
from lm_eval_tcr.harness.trace_log import TraceLog
from lm_eval_tcr.runtime.architecture import check_architecture
from lm_eval_tcr.runtime.distributed import close_process_group_at_exit
from lm_eval_tcr.runtime.fingerprint import weights_digest
from lm_eval_tcr.runtime.gates import check_heads
from lm_eval_tcr.storage.traces import Response, TraceLine

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class TcrLM(HFLM):
    """Takes all that `hf` takes, `Settings`, `trace` and `journal`; or a `config.tcr`."""

    def __init__(
        self,
        pretrained: Any = DEFAULT_MODEL,
        *,
        trace: Any = None,
        journal: Any = None,
        device: str | None = None,
        dtype: Any = None,
        **arguments: Any,
    ) -> None:
        self.earlier, arguments = EarlierRun.split(arguments)
        settings = {name: arguments.pop(name) for name in Settings.names() if name in arguments}
        self._settings = Settings(**settings)
        model_arguments.check_names(arguments)
        model_arguments.check_values(arguments | {"dtype": dtype})
        self._hf_arguments = arguments
        # Unset, it is `auto` for generation, and stays 1 for log-likelihoods.
        self._batch_size_given = "batch_size" in arguments
        check_parts(self._settings)
        self.trace_log, self._journal_root = TraceLog(trace), journal_root(journal)
        self._unshared: list[Job] = []
        self._lines: list[TraceLine] = []
        self._generation: list[dict[str, Any]] = []
        self._journal: Journal | None = None
        self._run: str | None = None
        self._weights: str | None = None
        self._noticed_loglikelihood = self._reported = self._uses_cache = False
        if isinstance(pretrained, os.PathLike):
            pretrained = os.fspath(pretrained)
        if isinstance(pretrained, str):
            self._tuning = next((name for name in ("delta", "peft") if arguments.get(name)), None)
            device = existing_device(device)
            dtype = usable_dtype(dtype, device)
        self._load(pretrained, device=device, dtype=dtype, **arguments)
        with self._precision():
            self.corrected = CorrectedModel(self.model, self.tokenizer, **settings)
        self.decoder = self.corrected._decoder
        self.earlier.check_bundle(self.corrected.settings)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> "TcrLM":
        """A `config.tcr` names a device, and lm-eval's command always adds one."""
        added = {k: v for k, v in (additional_config or {}).items() if v is not None}
        if "device" in arg_dict and added.get("device") in UNSET_DEVICES:
            added.pop("device", None)
        return cls(**arg_dict | added)

    def _load(self, pretrained: Any, **arguments: Any) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and arguments["device"] == "cpu":
            # Without this, accelerate leaves processes on CPUs unaware of each other.
            os.environ["ACCELERATE_USE_CPU"] = "true"
        close_process_group_at_exit()
        try:
            super().__init__(pretrained, **arguments)
        except TypeError as error:
            found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if found and found[1] in arguments:
                raise model_arguments.unknown_name(found[1]) from None
            raise
        if hasattr(self, "accelerator"):
            # `hf` does this only where it sees several GPUs, and with the rank within one machine.
            self._rank = self.accelerator.process_index
            self._world_size = self.accelerator.num_processes

    def _get_config(self, pretrained: str, **arguments: Any) -> None:
        """The last moment before the weights are fetched."""
        try:
            super()._get_config(pretrained, **arguments)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise TcrError(f"The model {pretrained} can't be loaded: {cause}") from error
        model_arguments.check_names(self._hf_arguments, self._config)
        check_architecture(self._config, bool(arguments.get("trust_remote_code")))
        config = self._config.get_text_config()
        shape = [getattr(config, name, 0) for name in ("num_hidden_layers", "num_attention_heads")]
        if all(shape):
            check_heads(self._settings.heads or (), *shape)
            candidate_layers(self._settings.mode, self._settings.dola_layers, config)
            found = possible_bundles(self._settings, pretrained, (shape[0], shape[1]), self._tuning)
            if (
                len(found) < 2
                and (self._settings.detector, self._settings.corrector) == (None,) * 2
            ):
                trained_selector(resolve(self._settings, found[0] if found else None, config))

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        self._begin_evaluation()
        jobs = make_jobs(self, requests)
        distinct = list({id(job): job for job in jobs}.values())
        self.decoder.check([job.request for job in distinct], self.max_length)
        self._refuse_cached_repeats(distinct)
        self._identify()
        run = str(self._run)
        generation = (generation_record(j.policy, j.request.max_new_tokens) for j in distinct)
        if self.earlier.differs(run, generation):
            logger.warning("This is not the recorded run again: the model or a setting differs.")
        self._journal = Journal(self._journal_root, run) if self._journal_root else None
        responses = self._respond(distinct, disable_tqdm or self.rank != 0)
        self._unshared += distinct
        self._lines += [job.trace_line(run, responses[job.key]) for job in distinct]
        if self.world_size == 1:
            self._record()
        _warn_of_limits(distinct, responses)
        vocabulary = self.decoder.vocabulary
        return [scored_text(self, vocabulary, job, responses[job.key]) for job in jobs]

    def _respond(self, jobs: list[Job], quiet: bool) -> dict[str, Response]:
        journal = self._journal
        responses = journal.read() if journal else {}
        todo = {job.key: job for job in jobs if job.key not in responses}
        done = sum(job.key in responses for job in jobs)
        if journal and done:
            logger.warning(
                "Resuming: %d of %d responses are in %s.", done, len(jobs), journal.folder
            )
        auto = self.batch_size == "auto" or not self._batch_size_given
        batch_size = (self.max_batch_size or 64) if auto else self.batch_size
        groups: dict[object, list[Job]] = {}
        for job in todo.values():
            groups.setdefault((job.policy.sampling, job.policy.dola_layers), []).append(job)
        with Progress(done + len(todo), done, quiet) as progress, self._precision():
            for group in groups.values():
                requests = [job.request for job in group]
                finished = self.decoder.decode(
                    requests, group[0].policy, batch_size, progress.written
                )
                for index, response in finished:
                    responses[group[index].key] = response
                    if journal:
                        journal.add(group[index].key, response)
                    progress.update()
        return responses

    def barrier(self) -> None:
        """Unlike `generate_until`, every rank gets here, even one whose share was all cached."""
        for job in self._unshared:
            del job.instance.resps[job.instance.repeats :]  # Those of the padding.
        self._record()
        super().barrier()

    def _record(self) -> None:
        generation = [generation_record(j.policy, j.request.max_new_tokens) for j in self._unshared]
        shares: list[Any] = [(self._lines, generation)]
        if self.world_size > 1:
            mine, shares = shares[0], [None] * self.world_size
            torch.distributed.all_gather_object(shares, mine)
        self._unshared, self._lines = [], []
        lines = [line for share, _ in shares for line in share]
        for settings in (settings for _, share in shares for settings in share):
            if settings not in self._generation:
                self._generation.append(settings)
        if lines and self.rank == 0:
            self.trace_log.add(lines)
        if lines and self._journal and self.rank == 0:  # Only the first process saves results.
            self._journal.complete({line.key for line in lines})

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        self._notice_loglikelihood()
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        self._notice_loglikelihood()
        return super().loglikelihood_rolling(requests, disable_tqdm)

    def _notice_loglikelihood(self) -> None:
        self._begin_evaluation()
        if not self._noticed_loglikelihood:
            logger.warning("Log-likelihood tasks are not corrected: they score as with --model hf.")
        self._noticed_loglikelihood = True

    def set_cache_hook(self, cache_hook: Any) -> None:
        self._begin_evaluation()
        self._uses_cache = cache_hook.dbdict is not None
        if self._uses_cache and response_cache.claim(cache_hook.dbdict, self._identify()):
            logger.warning("config.tcr does not count the responses that use_cache serves.")
            self.trace_log.keep_earlier(str(self._run))
        super().set_cache_hook(cache_hook)

    def _refuse_cached_repeats(self, jobs: list[Job]) -> None:
        random_heads = self.decoder.rule.corrects and self.decoder.rule.selector == "random"
        greedy_repeats = any(job.repeat and not job.policy.sampling.do_sample for job in jobs)
        if self._uses_cache and random_heads and greedy_repeats:
            raise TcrError(
                "use_cache keeps one response for all greedy repeats, but with selector=random "
                "they differ. Use journal=DIR in its place."
            )

    def _begin_evaluation(self) -> None:
        """One object may serve several evaluations, and each reports its own counts."""
        if self._reported:
            self._reported = self._uses_cache = False
            self._generation, self._weights = [], None
            self.trace_log.restart_counts()

    def get_model_info(self) -> dict[str, Any]:
        about = {
            "version": version("lm_eval_tcr"),
            "pretrained": self.model.name_or_path,
            "device": self.device.type,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            **model_arguments.worth_recording(self._hf_arguments),
            "run": self._run,
            "generation": sorted(self._generation, key=repr),
        }
        weights, self._reported = self._weights or weights_digest(self.model), True
        tcr = self.corrected.settings | about | self.trace_log.counts()
        return super().get_model_info() | {"tcr": tcr, WEIGHTS: weights}

    def _identify(self) -> dict[str, Any]:
        """Done for each evaluation, since the weights may have been trained in between."""
        identity = identity_of(self)
        # Skipped heads bear on one family each, so they are in the keys of its requests instead.
        of_all_requests = {key: value for key, value in identity.items() if key != "skipped_heads"}
        self._weights, self._run = identity["weights"], digest(of_all_requests)
        return identity

    def _precision(self) -> Any:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)


def _warn_of_limits(jobs: list[Job], responses: dict[str, Response]) -> None:
    """Our own tasks count this as a metric. Other people's have no place for it."""
    others = [job for job in jobs if not job.is_ours]
    cut = Counter(j.instance.task_name for j in others if responses[j.key].stop_reason == "length")
    for task, count in cut.items():
        logger.warning(
            "%s: %d responses reached the token limit. --gen_kwargs max_gen_toks=N raises it.",
            *(task, count),
        )
