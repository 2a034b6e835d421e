"""A rough time for each response, from a short timing of the model."""

import time
from dataclasses import dataclass

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSize
from lm_eval_tcr.problems import Family

_TIMED_TOKENS = 16
_ROWS_ON_A_PROCESSOR, _ROWS_OF_AUTO = 8, 64
# Guesses at a method's time over `base`'s. Knocked-out models read the text too.
_COSTS = {"dola": 1.5, "tcr-gold": 2.0, "random-gold": 2.0}
_COSTS |= dict.fromkeys(("random", "tcr", "ours", "exp1", "exp2"), 3.0)


@dataclass(frozen=True)
class Speed:
    """Tokens a second, for one process."""

    reading: float
    writing: float

    def seconds(self, method: str, size: TaskSize) -> float:
        return _COSTS.get(method, 1) * (size.read / self.reading + size.written / self.writing)


def measure(prompted: PromptedModel, family: Family, batch_size: int | str) -> Speed:
    rows = batch_size if isinstance(batch_size, int) else _ROWS_OF_AUTO
    if prompted.backbone.device.type == "cpu":
        rows = min(rows, _ROWS_ON_A_PROCESSOR)
    # Numbered, so that they share no start that would be read only once.
    prompts = (f"{n}. {family.draw(family.demo_hops[0], n).question}" for n in range(rows))
    tokenizer = prompted.vocabulary.tokenizer
    requests = [PromptStyle().request(tokenizer, own, _TIMED_TOKENS) for own in prompts]
    began, times = time.perf_counter(), []

    def note(_index: int, row: Row, start: int) -> None:
        times.extend([time.perf_counter()] * (len(row.tokens) - start))

    list(prompted.decoder.decode(requests, prompted.policy, rows, note))
    reading = sum(len(request.tokens) for request in requests) / (times[0] - began)
    written = len(times) - rows
    return Speed(reading, written / (times[-1] - times[0]) if written > 0 else reading)


def duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:,.1f} h"
