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
from lm_eval_tcr.decoding.dola import candidate_layers
from lm_eval_tcr.decoding.plugins import check_parts, part_digest
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.records import Response
from lm_eval_tcr.decoding.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import model_arguments, response_cache
from lm_eval_tcr.harness.evaluation import WEIGHTS
from lm_eval_tcr.harness.journal import Journal, journal_root
from lm_eval_tcr.harness.ledger import Entry, Ledger
from lm_eval_tcr.harness.placement import existing_device, usable_dtype
from lm_eval_tcr.harness.progress import Progress
from lm_eval_tcr.harness.requests import Job, make_jobs, scored_text
from lm_eval_tcr.runtime.architecture import check_architecture
from lm_eval_tcr.runtime.distributed import close_process_group_at_exit
from lm_eval_tcr.runtime.fingerprint import weights_digest
from lm_eval_tcr.runtime.gates import check_heads
from lm_eval_tcr.training.bundle_choice import possible_bundles

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Part of every journal's and cache's key. Raise it only if a request would get other tokens.
_DECODER_VERSION = "0.1.0"


class TcrLM(HFLM):
    """Takes all that `hf` takes, the fields of `Settings`, `trace` and `journal`."""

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
        own = {name: arguments.pop(name) for name in Settings.names() if name in arguments}
        self._settings = Settings(**own)
        model_arguments.check_names(arguments)
        model_arguments.check_values(arguments | {"dtype": dtype})
        self._hf_arguments = arguments
        # Unset, it is `auto` for generation, and stays 1 for log-likelihoods.
        self._batch_size_given = "batch_size" in arguments
        check_parts(self._settings)
        self._ledger, self._journal_root = Ledger(trace), journal_root(journal)
        self._unshared: list[Job] = []
        self._entries: list[Entry] = []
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
            self.corrected = CorrectedModel(self.model, self.tokenizer, **own)
        self._decoder = self.corrected._decoder
        if self._settings.guided:
            logger.warning("guided=true is not the paper's protocol. Label these results.")

    def _load(self, pretrained: Any, **arguments: Any) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and arguments["device"] == "cpu":
            # Without this, accelerate leaves processes on processors unaware of each other.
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
            possible_bundles(self._settings, pretrained, (shape[0], shape[1]), self._tuning)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        self._begin_evaluation()
        jobs = make_jobs(self, self._decoder, requests)
        distinct = list({id(job): job for job in jobs}.values())
        self._decoder.check([job.request for job in distinct], self.max_length)
        self.corrected._warn_about([job.request for job in distinct])
        self._refuse_cached_repeats(distinct)
        run = self._run = digest(self._identity())
        self._journal = Journal(self._journal_root, run) if self._journal_root else None
        responses = self._respond(distinct, disable_tqdm or self.rank != 0)
        self._unshared += distinct
        self._entries += [job.entry(run, responses[job.key]) for job in distinct]
        if self.world_size == 1:
            self._record()
        _warn_of_limits(distinct, responses)
        vocabulary = self._decoder.vocabulary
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
                finished = self._decoder.decode(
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
        generation = [job.generation_settings() for job in self._unshared]
        shares: list[Any] = [(self._entries, generation)]
        if self.world_size > 1:
            mine, shares = shares[0], [None] * self.world_size
            torch.distributed.all_gather_object(shares, mine)
        self._unshared, self._entries = [], []
        entries = [entry for share, _ in shares for entry in share]
        for settings in (settings for _, share in shares for settings in share):
            if settings not in self._generation:
                self._generation.append(settings)
        if entries and self.rank == 0:
            self._ledger.add(entries)
        if entries and self._journal and self.rank == 0:  # Only the first process saves results.
            self._journal.complete({entry.key for entry in entries})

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
        if self._uses_cache and response_cache.claim(cache_hook.dbdict, self._identity()):
            logger.warning("config.tcr does not count the responses that use_cache serves.")
            self._run = digest(self._identity())
            self._ledger.keep_earlier_trace(self._run)
        super().set_cache_hook(cache_hook)

    def _refuse_cached_repeats(self, jobs: list[Job]) -> None:
        random_heads = (
            self._settings.needs_heads and self.corrected.settings["selector"] == "random"
        )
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
            self._ledger.restart_counts()

    def get_model_info(self) -> dict[str, Any]:
        about = {
            "version": version("lm_eval_tcr"),
            "pretrained": self.model.name_or_path,
            "device": self.device.type,
            "run": self._run,
            "generation": sorted(self._generation, key=repr),
        }
        weights, self._reported = self._weights or weights_digest(self.model), True
        tcr = self.corrected.settings | about | self._ledger.counts()
        return super().get_model_info() | {"tcr": tcr, WEIGHTS: weights}

    def _identity(self) -> dict[str, Any]:
        """All that a stored response depends on, apart from its request."""
        configs = (self.model.config.to_dict(), self.model.generation_config.to_dict())
        ours = (self.corrected, self.model, self.tokenizer)
        self._weights = weights_digest(self.model)
        incidental = ("_name_or_path", "transformers_version")
        return self.corrected.settings | {
            "version": _DECODER_VERSION,
            "parts": [part_digest(p, ours) for p in self._decoder.own_parts.values()],
            "weights": self._weights,
            "config": digest(
                [{k: v for k, v in c.items() if k not in incidental} for c in configs]
            ),
            "tokenizer": digest(sorted(self.tokenizer.get_vocab().items()), self.add_bos_token),
            "think_end_token": self.think_end_token,
            "max_length": self.max_length,
            "precision": str((self.mixed_precision_dtype, self.softmax_dtype)),
        }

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
