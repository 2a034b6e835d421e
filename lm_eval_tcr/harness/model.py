"""`--model tcr-hf`: lm-eval's `hf`, with generation handed to this package's decoder."""

import logging
from collections import Counter
from importlib.metadata import version
from typing import Any

import torch

from lm_eval_tcr.corrected_model import CorrectedModel
from lm_eval_tcr.correction.plugins import check_parts
from lm_eval_tcr.correction.record import EarlierRun, generation_record
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.randomness import LM_EVAL_SEED, default_seed
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import model_arguments
from lm_eval_tcr.harness.evaluation import WEIGHTS
from lm_eval_tcr.harness.identity import identity_of, reserve_cache, run_hash
from lm_eval_tcr.harness.journal import Journal, journal_root
from lm_eval_tcr.harness.loading import UNSET_DEVICES, CheckedHFLM
from lm_eval_tcr.harness.progress import Progress
from lm_eval_tcr.harness.requests import Job, make_jobs, scored_text
from lm_eval_tcr.harness.trace_log import TraceLog
from lm_eval_tcr.runtime.fingerprint import weights_digest
from lm_eval_tcr.storage.traces import Response, TraceLine

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class TcrLM(CheckedHFLM):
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
        given = {name: arguments.pop(name) for name in Settings.names() if name in arguments}
        settings = Settings(**given)
        check_parts(settings)
        self.trace_log, self._journal_root = TraceLog(trace), journal_root(journal)
        self._journal: Journal | None = None
        # What this process has answered since the processes last pooled their responses.
        self._unrecorded: list[tuple[Job, TraceLine]] = []
        self._run: str | None = None
        self._weights: str | None = None
        self._noticed_loglikelihood = self._reported = self._uses_cache = False
        super().__init__(pretrained, settings, device, dtype, **arguments)
        self._attach_decoder(given)
        self.earlier.check_bundle(self.decoder.record())

    def _attach_decoder(self, given: dict[str, Any]) -> None:
        with self._precision():
            self.corrected = CorrectedModel(self.model, self.tokenizer, **given)
        self.decoder = self.corrected._decoder

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> "TcrLM":
        """A `config.tcr` names a device, and lm-eval's command always adds one."""
        added = {k: v for k, v in (additional_config or {}).items() if v is not None}
        if "device" in arg_dict and added.get("device") in UNSET_DEVICES:
            added.pop("device", None)
        return cls(**arg_dict | added)

    @property
    def rows_in_a_batch(self) -> int:
        """An unset batch size is `auto` for generation, and stays 1 for log-likelihoods."""
        auto = self.batch_size == "auto" or "batch_size" not in self.hf_arguments
        return (self.max_batch_size or 64) if auto else self.batch_size

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        self._begin_evaluation()
        jobs = make_jobs(self, requests)
        distinct = list({id(job): job for job in jobs}.values())
        self.decoder.check([job.request for job in distinct], self.max_length)
        self._refuse_cached_repeats(distinct)
        run = run_hash(self._identify())
        if self.earlier.differs(run, {job.generation for job in distinct}):
            logger.warning("This is not the recorded run again: the model or a setting differs.")
        if default_seed() not in (LM_EVAL_SEED, self.decoder.seed):
            logger.warning(
                "The model argument seed=%d overrides --seed. Change it to draw other samples.",
                self.decoder.seed,
            )
        self._journal = Journal(self._journal_root, run) if self._journal_root else None
        responses = self._respond(distinct, disable_tqdm or self.rank != 0)
        self._unrecorded += [(job, job.trace_line(run, responses[job.key])) for job in distinct]
        if self.world_size == 1:
            self._record()
        _warn_of_limits(distinct, responses)
        _warn_of_standing_aside(distinct, responses)
        return [scored_text(self, job, responses[job.key]) for job in jobs]

    def _respond(self, jobs: list[Job], quiet: bool) -> dict[str, Response]:
        """By each job's key, and from the journal as far as it has them."""
        journal = self._journal
        responses = journal.read() if journal else {}
        done = sum(job.key in responses for job in jobs)
        if journal and done:
            logger.warning(
                "Resuming: %d of %d responses are in %s.", done, len(jobs), journal.folder
            )
        if todo := {job.key: job for job in jobs if job.key not in responses}:
            with Progress(done + len(todo), done, quiet) as progress, self._precision():
                responses |= self._decode(list(todo.values()), progress)
        return responses

    def _decode(self, jobs: list[Job], progress: Progress) -> dict[str, Response]:
        groups: dict[object, list[Job]] = {}
        for job in jobs:
            groups.setdefault((job.policy.sampling, job.policy.dola_layers), []).append(job)
        responses = {}
        for group in groups.values():
            requests, policy = [job.request for job in group], group[0].policy
            finished = self.decoder.decode(requests, policy, self.rows_in_a_batch, progress.written)
            for index, response in finished:
                responses[group[index].key] = response
                if self._journal:
                    self._journal.add(group[index].key, response)
                progress.update()
        return responses

    def barrier(self) -> None:
        """Unlike `generate_until`, every rank gets here, even one whose share was all cached."""
        for job, _ in self._unrecorded:
            del job.instance.resps[job.instance.repeats :]  # Those of the padding.
        self._record()
        super().barrier()

    def _record(self) -> None:
        """Pools the responses in the first process, which is the one that saves results."""
        shares = self.gather_object([(line, job.generation) for job, line in self._unrecorded])
        self._unrecorded = []
        if pooled := [pair for share in shares or () for pair in share]:
            lines, generations = zip(*pooled, strict=True)
            self.trace_log.add(lines, generations)
            if self._journal:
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
        if self._uses_cache and reserve_cache(cache_hook.dbdict, self._identify()):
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
            self._weights = None
            self.trace_log.restart_counts()

    def get_model_info(self) -> dict[str, Any]:
        loaded, hashes = self._about_the_weights()
        about = {
            "version": version("lm_eval_tcr"),
            "pretrained": self.model.name_or_path,
            **loaded,
            **model_arguments.worth_recording(self.hf_arguments),
            "run": self._run,
            "generation": generation_record(self.trace_log.generations),
        }
        self._reported = True
        tcr = self.decoder.record() | about | self.trace_log.counts()
        return super().get_model_info() | {"tcr": tcr} | hashes

    def _about_the_weights(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What goes into `config.tcr`, and what goes beside it."""
        dtype = model_arguments.worth_recording({"dtype": self.model.dtype})
        weights = self._weights or weights_digest(self.model)
        place = {"device": self.device.type, "engine": self.corrected.engine}
        return place | dtype, {WEIGHTS: weights}

    def identity(self) -> dict[str, Any]:
        return identity_of(self)

    def _identify(self) -> dict[str, Any]:
        """Done for each evaluation, since the weights may have been trained in between."""
        identity = self.identity()
        self._weights, self._run = identity["weights"], run_hash(identity)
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


def _warn_of_standing_aside(jobs: list[Job], responses: dict[str, Response]) -> None:
    totals = Counter(job.instance.task_name for job in jobs)
    uses = ((job.instance.task_name, responses[job.key].focus) for job in jobs)
    aside = Counter((task, use.stood_aside) for task, use in uses if use and use.stood_aside)
    for (task, reason), count in aside.items():
        logger.warning(
            "%s: focus stood aside in %d of %d responses, because %s.",
            *(task, count, totals[task], reason),
        )
