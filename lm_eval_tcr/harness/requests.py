"""From lm-eval's requests to the decoder's, and from a response to the text that lm-eval scores."""

import json
import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

from lm_eval.models.utils import handle_stop_sequences, postprocess_generated_text
from lm_eval.utils import handle_non_serializable, hash_string, warning_once

from lm_eval_tcr.correction.record import Generation
from lm_eval_tcr.decoding.generation import BUDGET_NAMES
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.completions import from_tokens
from lm_eval_tcr.options import as_whole
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.storage.traces import Response, TraceLine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """One repeat of one of lm-eval's requests. `key` is what the journal stores it under."""

    instance: Any
    repeat: int
    request: Request
    policy: Policy
    key: str

    @property
    def is_ours(self) -> bool:
        doc = self.instance.doc
        return bool(self.request.task) or (isinstance(doc, dict) and doc.get("task") == BIG_GSM)

    @property
    def generation(self) -> Generation:
        return Generation(
            **vars(self.policy.sampling),
            max_new_tokens=self.request.max_new_tokens,
            dola_layers=self.policy.dola_layers,
        )

    def trace_line(self, run: str, response: Response) -> TraceLine:
        doc = self.instance.doc
        return TraceLine(
            run=run,
            task=self.instance.task_name,
            doc_id=self.instance.doc_id,
            doc_hash=_doc_hash(doc),
            id=str(doc["id"]) if isinstance(doc, dict) and "id" in doc else None,
            repeat=self.repeat,
            key=self.key,
            **{name: value for name, value in vars(response).items() if value is not None},
        )


def make_jobs(lm: Any, instances: list[Any]) -> list[Job]:
    """One for each instance. Those that pad a rank's share get the job that they copy."""
    jobs: dict[tuple[object, ...], Job] = {}
    policies: dict[str, Policy] = {}
    seen: Counter[tuple[object, ...]] = Counter()
    ordered = []
    for instance in instances:
        prompt, gen_kwargs = instance.args[0], dict(instance.args[1])
        identity = (instance.task_name, instance.doc_id, instance.idx, digest(*instance.args))
        repeat = seen[identity] % (instance.repeats or 1) if lm.world_size > 1 else seen[identity]
        seen[identity] += 1
        if (*identity, repeat) not in jobs:
            request = _request(lm, prompt, gen_kwargs, instance.doc, repeat)
            if repr(gen_kwargs) not in policies:
                policies[repr(gen_kwargs)] = lm.decoder.policy(gen_kwargs)
            policy = policies[repr(gen_kwargs)]
            skipped = lm.decoder.rule.skipped_heads.get(request.family, ())
            key = digest(request, policy.sampling, policy.dola_layers, *skipped)
            jobs[(*identity, repeat)] = Job(instance, repeat, request, policy, key)
        ordered.append(jobs[(*identity, repeat)])
    return ordered


def scored_text(lm: Any, job: Job, response: Response) -> str:
    """Without the thinking and the stop string, exactly as `hf` returns it."""
    end = lm.think_end_token
    if job.is_ours:
        vocabulary, reached = lm.decoder.vocabulary, response.stop_reason == "length"
        completion = from_tokens(vocabulary, response.tokens, job.request.stop, end, reached)
        # Guided text starts with the solution, even where the prompt has opened a thinking block.
        completion.thinking_removed |= job.policy.guided
        return completion
    text = lm.tok_decode(response.tokens)
    if isinstance(end, int):
        ends = [i + 1 for i, token in enumerate(response.tokens) if token == end]
        text, end = lm.tok_decode(response.tokens[max(ends, default=0) :]).lstrip(), None
    return postprocess_generated_text(text, list(job.request.stop), end)


def _request(lm: Any, prompt: str, gen_kwargs: dict[str, Any], doc: Any, repeat: int) -> Request:
    """Takes the stop strings and the budget out of `gen_kwargs`."""
    budgets = {n: as_whole(v) for n in BUDGET_NAMES if (v := gen_kwargs.pop(n, None)) is not None}
    budget = next(iter(budgets.values()), lm.max_gen_toks)
    if any(value != budget for value in budgets.values()):
        warning_once(logger, f"The token budgets {budgets} differ. The first is used.")
    tokens = lm.tok_batch_encode([prompt])[0][0].tolist() if prompt else [lm.prefix_token_id]
    if (total := gen_kwargs.pop("max_length", None)) is not None:
        budget = total - len(tokens)
        warning_once(
            logger, f"max_length={total} counts the prompt, and replaces the token budget."
        )
    until = gen_kwargs.pop("until", None)
    eos = lm.tokenizer.eos_token
    stop = handle_stop_sequences(list(until) if isinstance(until, list | tuple) else until, eos)
    end = lm.think_end_token
    # The document is in the key so that two with the same prompt are sampled independently.
    key = digest(prompt, json.dumps(doc, default=lambda _: None), repeat)
    return Request(
        prompt,
        tuple(tokens),
        budget,
        key,
        tuple(filter(None, stop)),
        lm.tok_decode(end, skip_special_tokens=False) if isinstance(end, int) else end,
        *_templated(doc),
    )


def _doc_hash(doc: Any) -> str:
    """As in lm-eval's sample logs, whose `doc_id` is another one under `--samples`."""
    return hash_string(
        json.dumps(doc, indent=2, default=handle_non_serializable, ensure_ascii=False)
    )


def _templated(doc: Any) -> tuple[str | None, str | None]:
    """The task and the question of one of our problems. Its solution goes no further."""
    if not isinstance(doc, dict) or not {"task", "hops", "question"} <= doc.keys():
        return None, None
    try:
        parse_task(str(doc["task"]))
    except TcrError:
        return None, None
    return doc["task"], doc["question"]
