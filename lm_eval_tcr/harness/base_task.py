"""What our lm-eval tasks share: the prompt, generation settings and checks on requests."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import datasets
from lm_eval.api.task import ConfigurableTask

from lm_eval_tcr.alignment.thinking import ends_in_thinking
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import backends
from lm_eval_tcr.harness.completions import with_unfinished_thinking_marked
from lm_eval_tcr.harness.metrics import OUT_OF_TOKENS, Metric, average_scores
from lm_eval_tcr.harness.task_settings import (
    greedy_unless_asked,
    overridden,
    read_generation,
    whole_number,
)
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.prompts import STOP, chat_messages, plain_prompt

logger = logging.getLogger(__name__)

# The keys of a task config that leave the problems and their scoring alone.
OPTIONS = (
    "task_alias",
    "description",
    "num_fewshot",
    "generation_kwargs",
    "repeats",
    "filter_list",
)


class Doc(TypedDict):
    """What lm-eval calls a document: one problem. A task may add further fields."""

    id: str
    task: str
    question: str
    answer: str


class ReasoningTask(ConfigurableTask):
    """A task that asks for a worked solution. Each of its `rows` is a `Doc`."""

    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        metadata: dict[str, Any],
        *,
        rows: Sequence[Mapping[str, object]],
        metrics: Sequence[Metric],
        token_budget: int,
        num_fewshot: int | None,
    ) -> None:
        if unknown := sorted(options.keys() - set(OPTIONS)):
            raise TcrError(
                f"{name} cannot take {', '.join(unknown)} from a config. "
                f"It takes metadata, {', '.join(OPTIONS)}."
            )
        self._rows = rows
        self._demonstrations: list[Problem] = []
        self._generation = {"until": list(STOP), "max_gen_toks": token_budget}
        self._generation |= read_generation(options.get("generation_kwargs") or {})
        config = options | {
            "task": name,
            "output_type": "generate_until",
            "test_split": "test",
            "doc_to_text": "question",
            "doc_to_target": "answer",
            # Any value stops lm-eval from looking our metrics up on the Hugging Face hub.
            "process_results": f"{type(self).__module__}.{type(self).__name__}",
            "metric_list": [
                {
                    "metric": m.name,
                    "aggregation": m.aggregation,
                    "higher_is_better": m.higher_is_better,
                }
                for m in (*metrics, OUT_OF_TOKENS)
            ],
            "generation_kwargs": greedy_unless_asked(self._generation),
            # The model's arguments arrive here too, and may hold a whole model.
            "metadata": {k: v for k, v in metadata.items() if isinstance(v, str | int | float)},
        }
        super().__init__(config=config)
        self.set_config("num_fewshot", options.get("num_fewshot", num_fewshot))

    def demonstrations(self, count: int) -> list[Problem]:
        raise NotImplementedError

    def score(self, doc: Doc, response: str) -> dict[str, float]:
        raise NotImplementedError

    def scored_part(self, response: str) -> str:
        return response

    def download(self, *_: Any, **__: Any) -> None:
        self.dataset = {"test": datasets.Dataset.from_list(self._rows)}

    def fewshot_docs(self) -> None:
        """None, so that lm-eval makes no sampler: every problem has the same demonstrations."""

    def set_config(self, key: str, value: Any, update: bool = False) -> None:
        if key == "generation_kwargs":
            # Kept apart from the config, where a default would look like the user's choice.
            self._generation = overridden(self._generation, read_generation(value))
            value, update = greedy_unless_asked(self._generation), False
        elif key == "num_fewshot" and value is not None:
            value = whole_number("num_fewshot", value, 0)
            self._demonstrations = self.demonstrations(value)
        super().set_config(key, value, update)

    def fewshot_context(
        self,
        doc: Doc,
        num_fewshot: int,
        system_instruction: str | None = None,
        apply_chat_template: bool = False,
        fewshot_as_multiturn: bool = False,
        chat_template: Callable[..., Any] | None = None,
        **_: Any,
    ) -> Any:
        if len(self._demonstrations) != num_fewshot:
            self._demonstrations = self.demonstrations(num_fewshot)
        demos, question = self._demonstrations, self.doc_to_text(doc)
        description = self.resolve_field(doc, self.config.description)
        system = [text for text in (system_instruction, description) if text]
        if not (apply_chat_template and chat_template):
            return "\n\n".join([*system, plain_prompt(demos, question)])
        if demos and not fewshot_as_multiturn:
            demos, question = [], plain_prompt(demos, question)
        opening = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        return chat_template(opening + chat_messages(demos, question), add_generation_prompt=True)

    def build_all_requests(self, **arguments: Any) -> None:
        if (arguments.get("limit") or 0) > len(self._rows):
            logger.warning(
                "%s has %d problems, fewer than --limit asks for.", self.task_name, len(self._rows)
            )
        # lm-eval's request cache ignores seeds, counts and generation settings, so it would pair
        # old prompts with new problems.
        super().build_all_requests(**arguments | {"cache_requests": False})
        backends.check_requests(self.task_name, self.instances)

    def apply_filters(self) -> Any:
        """Before any filter, each response is made to read the same on every back end."""
        think_end, unexplained, unknown = backends.think_end(), 0, 0
        loses_thinking = backends.loses_thinking()
        for instance in self.instances:
            for index, response in enumerate(instance.resps):
                if loses_thinking and type(response) is str:  # It comes from an older cache.
                    unknown += 1
                elif isinstance(response, str):
                    marked = with_unfinished_thinking_marked(instance.args[0], response, think_end)
                    instance.resps[index] = self.scored_part(marked)
                    ended = getattr(marked, "reached_limit", None) is False
                    unexplained += ended and ends_in_thinking(marked)
        if unknown:
            logger.warning(
                "%s: %d responses come from a --use_cache file that doesn't record whether their "
                "thinking ended, so cut-off thinking may count as an answer. Use a new cache.",
                *(self.task_name, unknown),
            )
        if unexplained:
            logger.warning(
                "%s: %d responses end inside their thinking, before the token limit, and have no "
                "answer. If a server drops the closing marker, tell it to keep special tokens.",
                *(self.task_name, unexplained),
            )
        return super().apply_filters()

    def process_results(self, doc: Doc, results: list[Any]) -> dict[str, float]:
        if "bypass" in self._metric_fn_list:  # --predict_only
            return {"bypass": 0.0}
        # A user's filter may keep several of a problem's repeats.
        responses = results[0] if isinstance(results[0], list | tuple) else results[:1]
        return average_scores([self.score(doc, "" if r is None else r) for r in responses])
