"""Runs lm-eval in this process, without the seconds it takes to index its own tasks."""

from collections.abc import Callable
from functools import partial

from lm_eval.api.model import LM

from lm_eval_tcr.harness import register


class Scripted(LM):
    """Answers each request from its document, and keeps the requests."""

    tokenizer_name = "scripted"

    def __init__(self, answer: Callable[[dict], str] = lambda doc: doc["solution"]):
        super().__init__()
        self.answer = answer
        self.requests = []
        self.chats = []

    def generate_until(self, requests):
        self.requests += requests
        return [self.answer(request.doc) for request in requests]

    def apply_chat_template(self, chat_history, add_generation_prompt=True):
        assert add_generation_prompt
        self.chats.append(chat_history)
        return repr(chat_history)

    def loglikelihood(self, requests):
        raise NotImplementedError

    def loglikelihood_rolling(self, requests):
        raise NotImplementedError


def manager(**arguments):
    register()
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=False, **arguments)


def evaluate(model, tasks, metadata=None, include_path=None, **arguments):
    tasks_known = manager(metadata=metadata, include_path=include_path)
    from lm_eval import simple_evaluate

    return simple_evaluate(model=model, tasks=tasks, task_manager=tasks_known, **arguments)


def write_foreign_task(folder, name):
    """A task of the user's own, which has nothing to do with this package."""
    data = folder / f"{name}.jsonl"
    data.write_text('{"q": "Say hi", "solution": "hi"}\n' * 3, encoding="utf-8")
    (folder / f"{name}.yaml").write_text(
        f"task: {name}\n"
        "dataset_path: json\n"
        f"dataset_kwargs: {{data_files: {{test: '{data.as_posix()}'}}, "
        f"cache_dir: '{(folder / 'cache').as_posix()}'}}\n"
        "test_split: test\ndoc_to_text: q\ndoc_to_target: solution\n"
        "generation_kwargs: {until: [x]}\n"
        "metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]\n",
        encoding="utf-8",
    )


def command(monkeypatch, *arguments):
    """Runs the `lm_eval` command, and returns its exit status."""
    register()
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("lm_eval.__main__.setup_logging", lambda: None)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    monkeypatch.setattr("sys.argv", ["lm_eval", *map(str, arguments)])
    try:
        cli_evaluate()
    except SystemExit as stop:
        return stop.code
    finally:
        monkeypatch.setattr("lm_eval.tasks.TaskManager", TaskManager)
    return 0
