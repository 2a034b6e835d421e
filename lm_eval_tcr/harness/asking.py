"""Asks any of lm-eval's back ends a few problems at a time, and hands on each response at once."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

from lm_eval_tcr.decoding.randomness import LM_EVAL_SEED
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import backends, evaluation
from lm_eval_tcr.harness.backend_hooks import returning_completions
from lm_eval_tcr.harness.command import OUR_MODELS
from lm_eval_tcr.harness.completions import with_unfinished_thinking_marked
from lm_eval_tcr.harness.hop_task import HopTask
from lm_eval_tcr.harness.registration import register
from lm_eval_tcr.problems.budget import estimate_text_tokens

logger = logging.getLogger(__name__)

# Seconds to wait after a server has failed all of lm-eval's own retries. A response resets them.
PAUSES = (5, 20)


def load_back_end(name: str, arguments: dict[str, Any]) -> Any:
    register()
    try:
        kind = get_model(name)
    except ValueError:
        raise TcrError(
            f"--model takes a back end of lm-eval, such as tcr-hf, hf or local-completions, and "
            f"not {name!r}. For a model's name, write --model-args pretrained=NAME."
        ) from None
    defaults = {"seed": LM_EVAL_SEED} if name in OUR_MODELS else {}
    try:
        return kind.create_from_arg_obj(defaults | arguments)
    except (OSError, TypeError, ValueError, ImportError, AssertionError) as error:
        if isinstance(error, TcrError):
            raise
        raise TcrError(f"{name} can't be loaded with these --model-args: {error!s:.400}") from error


@dataclass(frozen=True)
class Batch:
    task: HopTask
    requests: dict[int, Instance]  # by the problem's index
    tokens: int  # the most that one request can spend, with its prompt
    fits: bool  # whether that fits the model's context, as far as is known


class Asker:
    def __init__(
        self,
        lm: Any,
        chat: bool | None,
        system: str | None,
        options: dict[str, Any],
        metadata: dict[str, Any],
    ) -> None:
        """`options` and `metadata` are a task's. A chat API gets a chat unless told otherwise."""
        self._lm, self._kinds = lm, backends.class_names(lm)
        self._system, self._options, self._metadata = system, options, metadata
        self.chat = any("Chat" in kind for kind in self._kinds) if chat is None else chat
        if lm.world_size > 1:
            raise TcrError("tcr horizon runs in one process. Start it without accelerate launch.")

    def identity(self) -> str | None:
        """Of the weights and the rule, where the back end shows them."""
        if "TcrLM" not in self._kinds:
            return evaluation.weights_of(self._lm).get(evaluation.WEIGHTS)
        from lm_eval_tcr.harness.identity import run_hash

        return run_hash(self._lm.identity())

    def batch(self, name: str, indices: range) -> Batch:
        """The task must have that many problems."""
        task = HopTask(name, self._options, self._metadata | {"num_problems": indices.stop})
        requests = {}
        for index in indices:
            doc = task.eval_docs[index]
            prompt = task.fewshot_context(
                doc,
                task.config.num_fewshot,
                system_instruction=self._system,
                apply_chat_template=self.chat,
                fewshot_as_multiturn=True,
                chat_template=self._lm.apply_chat_template,
            )
            requests[index] = task.construct_requests(doc, prompt, metadata=(name, index, 1))
        prompts = [request.args[0] for request in requests.values()]
        context, longest = backends.measure(self._lm, prompts) or (
            None,
            max(estimate_text_tokens(str(prompt)) for prompt in prompts),
        )
        tokens = longest + task.config.generation_kwargs["max_gen_toks"]
        return Batch(task, requests, tokens, context is None or tokens <= context)

    def ask(self, batch: Batch, indices: Sequence[int], keep: Callable[[int, str], None]) -> None:
        """Calls `keep` once for each. A server is asked again only what it has not answered."""
        waiting = {index: batch.requests[index] for index in indices}

        with backends.answering(self._lm):
            backends.check_requests(batch.task.task_name, list(waiting.values()))
            think_end = backends.think_end()  # The hooks hide it while the back end answers.

        def receive(index: int, response: str | None) -> None:
            prompt = waiting[index].args[0]
            marked = with_unfinished_thinking_marked(prompt, response or "", think_end)
            keep(index, batch.task.scored_part(marked))
            del waiting[index]

        def add_partial(method: str, request: tuple[Any, ...], response: str) -> None:
            for index in [i for i, asked in waiting.items() if asked.args[0] == request[0]]:
                receive(index, response)

        pauses = list(PAUSES)
        with (
            returning_completions(self._lm, {batch.task.task_name}),
            _null_as_empty(self._lm) if "TemplateAPI" in self._kinds else nullcontext(),
            # A back end shows each response to its cache as soon as it has it.
            patch.object(self._lm, "cache_hook", SimpleNamespace(add_partial=add_partial)),
        ):
            while asked := dict(waiting):
                try:
                    responses = self._lm.generate_until(list(asked.values()))
                except Exception as error:
                    if "TemplateAPI" not in self._kinds or isinstance(error, TcrError):
                        raise
                    pauses = list(PAUSES) if len(waiting) < len(asked) else pauses
                    _pause_or_give_up(batch.task.task_name, error, pauses)
                    continue
                for index, response in zip(asked, responses, strict=True):
                    if index in waiting:
                        receive(index, response)


def _null_as_empty(lm: Any) -> AbstractContextManager[Any]:
    """lm-eval hides a null reply from its cache, so a later failure would have it asked again."""
    parse = lm.parse_generations

    def parse_generations(outputs: Any, **options: Any) -> list[str]:
        return ["" if text is None else text for text in parse(outputs=outputs, **options)]

    return patch.object(lm, "parse_generations", parse_generations)


def _pause_or_give_up(task: str, error: Exception, pauses: list[int]) -> None:
    cause = f"{type(error).__name__}: {error!s:.200}"
    if not pauses:
        raise TcrError(
            f"The server keeps failing at {task} ({cause}).\nThe responses so far are kept, so run "
            "the command again. If the problems are too long for it, give a range of hops, as in "
            "--tasks moas_2..50."
        ) from None
    logger.warning("The server failed (%s). Trying again in %d s.", cause, pauses[0])
    time.sleep(pauses.pop(0))
