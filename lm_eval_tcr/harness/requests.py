"""From lm-eval's requests to the decoder's, and from a response to the text that lm-eval scores."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from lm_eval.models.utils import handle_stop_sequences, postprocess_generated_text

from lm_eval_tcr.decoding.decoder import Decoder
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.records import Request, Response
from lm_eval_tcr.decoding.rounds import Policy
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.ledger import Entry
from lm_eval_tcr.problems import parse_task

# In order of priority. `max_gen_toks` is last, since it is what a task sets, and not the user.
_BUDGET_NAMES = ("max_new_tokens", "max_tokens", "max_completion_tokens", "max_gen_toks")


@dataclass(frozen=True)
class Job:
    instance: Any
    repeat: int
    request: Request
    policy: Policy
    key: str

    def entry(self, response: Response) -> Entry:
        doc = self.instance.doc
        name = str(doc["id"]) if isinstance(doc, dict) and "id" in doc else None
        task, doc_id = self.instance.task_name, self.instance.doc_id
        return Entry(task, doc_id, name, self.repeat, self.key, response)


def make_jobs(lm: Any, decoder: Decoder, instances: list[Any]) -> list[Job]:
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
                policies[repr(gen_kwargs)] = decoder.policy(gen_kwargs)
            policy = policies[repr(gen_kwargs)]
            key = digest(request, policy.sampling, policy.dola_layers)
            jobs[(*identity, repeat)] = Job(instance, repeat, request, policy, key)
        ordered.append(jobs[(*identity, repeat)])
    return ordered


def scored_text(lm: Any, job: Job, response: Response) -> str:
    """Without the thinking and the stop string, exactly as `hf` returns it."""
    text, end = response.text, lm.think_end_token
    if isinstance(end, int):
        ends = [i + 1 for i, token in enumerate(response.tokens) if token == end]
        text, end = lm.tok_decode(response.tokens[max(ends, default=0) :]).lstrip(), None
    return postprocess_generated_text(text, list(job.request.stop), end)


def _request(lm: Any, prompt: str, gen_kwargs: dict[str, Any], doc: Any, repeat: int) -> Request:
    """Takes the stop strings and the budget out of `gen_kwargs`."""
    budgets = [gen_kwargs.pop(name, None) for name in _BUDGET_NAMES]
    budget = next((value for value in budgets if value is not None), lm.max_gen_toks)
    tokens = lm.tok_batch_encode([prompt])[0][0].tolist() if prompt else [lm.prefix_token_id]
    if (total := gen_kwargs.pop("max_length", None)) is not None:
        budget = total - len(tokens)
    until = gen_kwargs.pop("until", None)
    eos = lm.tokenizer.eos_token
    stop = handle_stop_sequences(list(until) if isinstance(until, list | tuple) else until, eos)
    end = lm.think_end_token
    # The document is in the key so that two with the same prompt are sampled independently.
    key = digest(prompt, json.dumps(doc, sort_keys=True, default=lambda _: None), repeat)
    return Request(
        prompt,
        tuple(tokens),
        budget,
        key,
        tuple(filter(None, stop)),
        lm.tok_decode(end, skip_special_tokens=False) if isinstance(end, int) else end,
        *_templated(doc),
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
