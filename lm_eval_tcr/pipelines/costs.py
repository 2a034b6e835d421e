"""What work costs, so that a pipeline can size it to a budget and say how long it will take.

The unit is one token that the intact model reads in a prefill. A `Timing` turns it into seconds.
"""

import time
from dataclasses import dataclass

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.problems import Family

# The cost of each token of a text that is:
KNOCKOUT = 0.6  # read again under a knockout, which skips the layers below its head
GRADIENTS = 5  # read for the gradients of a screen
DECODING = 3  # decoded, unless that was timed
LORA_TRAINING = 7  # trained on for three epochs, by a LoRA selector as large as the model
SCALES_TRAINING = 2.2  # trained on by the heads' scales
FOCUS_TRAINING = 3.5  # trained on by focus, with its share of the decoding that validates
SCALES_JUDGING = 1.7  # read again under the scales, to judge them
FRESH_SOLUTION = 2.2  # read and scored both before and after a knockout
# Guesses at a method's time over that of `base`. Knocked-out models read the text too.
_METHODS = {"dola": 1.5, "tcr-gold": 2.0, "random-gold": 2.0}
_METHODS |= dict.fromkeys(("random", "tcr", "ours", "exp1", "exp2"), 3.0)

_TIMED_TOKENS = 16
_ROWS_ON_A_CPU, _ROWS_OF_AUTO = 8, 64


@dataclass(frozen=True)
class Timing:
    """One process took `seconds` to read `tokens`. `decoding` is the cost of a decoded token."""

    tokens: float
    seconds: float
    decoding: float = DECODING

    @classmethod
    def of_decoding(
        cls, prompted: PromptedModel, family: Family, batch_size: int | str
    ) -> "Timing":
        """Decodes a few tokens for one batch of short prompts."""
        rows = batch_size if isinstance(batch_size, int) else _ROWS_OF_AUTO
        if prompted.backbone.device.type == "cpu":
            rows = min(rows, _ROWS_ON_A_CPU)
        # Numbered, so that they share no start that would be read only once.
        prompts = (f"{n}. {family.draw(family.demo_hops[0], n).question}" for n in range(rows))
        tokenizer = prompted.vocabulary.tokenizer
        requests = [PromptStyle().request(tokenizer, prompt, _TIMED_TOKENS) for prompt in prompts]
        began, token_times = time.perf_counter(), []

        def note_time(_index: int, row: Row, start: int) -> None:
            token_times.extend([time.perf_counter()] * (len(row.tokens) - start))

        list(prompted.decoder.decode(requests, prompted.policy, rows, note_time))
        tokens, seconds = sum(len(request.tokens) for request in requests), token_times[0] - began
        # Each row's first token comes from the prefill.
        decoded, decoding_seconds = len(token_times) - rows, token_times[-1] - token_times[0]
        decoding = decoding_seconds / decoded * tokens / seconds if decoded > 0 else 1
        return cls(tokens, seconds, decoding)

    @property
    def tokens_a_second(self) -> float:
        return self.tokens / self.seconds

    def affordable(self, budget: float) -> float:
        """The cost that one process can meet in `budget` minutes, of which the timing took some."""
        return (60 * budget - self.seconds) * self.tokens_a_second

    def minutes_in_all(self, cost: float) -> float:
        """For the timing, and then for one process to meet `cost`."""
        return (self.seconds + cost / self.tokens_a_second) / 60

    def response_seconds(self, method: str, read: float, written: float) -> float:
        """For a prompt of `read` tokens and a response of `written` ones."""
        cost = _METHODS.get(method, 1) * (read + self.decoding * written)
        return cost / self.tokens_a_second


def is_over_budget(minutes: float, budget: float | None) -> bool:
    """By more than the estimates are good for."""
    return budget is not None and minutes > 1.1 * budget


def duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:,.1f} h"
