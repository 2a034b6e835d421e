"""Learns the attention biases and the heads' scales of `combine=focus`.

The table of biases has far more cells than a few hundred solutions could fill. So each head learns
one number for each of `relations`, and a cell is the sum of those that it belongs to.

Biases that just suffice at 30 hops fail at 50, where the items lie further back and have more
rivals. So training imitates longer problems. It skips positions before the response, as PoSE does
(Zhu et al., 2024), and it shifts some biases at random against the step's own item.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.rows import label_text
from lm_eval_tcr.problems import Family, Problem, parse_task
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.caches import Context
from lm_eval_tcr.runtime.focus import OFFSETS, QUERY_PARTS, TABLE_SHAPE, Focus, Part
from lm_eval_tcr.training.solutions import SolutionTrainer
from lm_eval_tcr.training.trainer import ParameterGroup

# Past `_STEPS_AT_FULL_RATE` steps, the rates shrink with the square root of their number.
BIAS_RATE, SCALE_RATE, _STEPS_AT_FULL_RATE = 0.25, 0.02, 200
MOST_SKIPPED = 700
# The most that is taken from this item's bias, and added to that of distant items and steps.
HANDICAP, CROWDING = 2.0, 1.4
_SHORTEST, _GROWING_SHARE = 2, 0.6


def relations() -> dict[str, torch.Tensor]:
    """For each, its weight in every cell of a head's table."""
    query, key, offset = torch.meshgrid(
        torch.tensor(QUERY_PARTS), torch.arange(Part.NONE), torch.tensor(OFFSETS), indexing="ij"
    )
    item, tail = key == Part.ITEM, key == Part.TAIL
    response = key >= Part.OPENING
    opening, closing = query == Part.OPENING, query == Part.CLOSING
    named = {
        "the demonstrations": key == Part.CONTEXT,
        "the question's start": key == Part.QUESTION,
        "the question's tail": tail,
        "the other items": item & ((offset < 0) | (offset > 1)),
        "the item before": item & (offset == -1),
        "this item": item & (offset == 0),
        "the next item": item & (offset == 1),
        "the tail, at the last item": tail & (offset == 1),
        "older steps": response & (offset < -1),
        "the previous step": response & (offset == -1),
        "this step": response & (offset == 0),
        "the demonstrations, in the opening": opening & (key == Part.CONTEXT),
        "the question's start, in the opening": opening & (key == Part.QUESTION),
        "the demonstrations, in the closing": closing & (key == Part.CONTEXT),
        "the tail, in the closing": closing & tail,
        "the items, in the closing": closing & item,
        "older steps, in the closing": closing & response & (offset < -1),
        # A conclusion may cite the latest step of some kind, so heads need a sense of recency.
        "an item's age, in the closing": (closing & item) * (-1 - offset).clamp(min=0) / 3,
        "a step's age, in the closing": (closing & response) * (-1 - offset).clamp(min=0) / 3,
    }
    return {name: cells.float() for name, cells in named.items()}


class FocusTrainer(SolutionTrainer):
    remedy = "--focus 0"
    if_out_of_memory = "Training focus needs more memory. Use fewer hops, or --focus 0."
    learns_to_stop = True

    def __init__(
        self,
        prompted: PromptedModel,
        batches: Sequence[Sequence[Problem]],
        styles: Sequence[PromptStyle] = (),
    ) -> None:
        backbone = prompted.backbone
        shape = backbone.layer_count, backbone.head_count
        self._cells = torch.stack(list(relations().values()))
        start = torch.tensor([HANDICAP / 2 * (name == "this item") for name in relations()])
        self.biases = start.repeat(*shape, 1).requires_grad_()
        self.scales = torch.ones(shape, requires_grad=True)
        groups = ParameterGroup([self.biases], BIAS_RATE), ParameterGroup([self.scales], SCALE_RATE)
        super().__init__(prompted, groups, batches, styles)

    def focus(self) -> Focus:
        return Focus(torch.tensordot(self.biases, self._cells, 1), self.scales)

    def intervention(self, contexts: Sequence[Context]) -> AbstractContextManager[None]:
        rng, focus, shift = random.Random(self.step), self.focus(), torch.zeros(TABLE_SHAPE)
        shift[:, Part.ITEM, OFFSETS.index(0)] = -rng.uniform(0, HANDICAP)
        shift[:, Part.ITEM, [0, -1]] = shift[:, Part.STEP, 0] = rng.uniform(0, CROWDING)
        shifted = Focus(focus.biases + shift, focus.scales)
        for context in contexts:
            context.focus = shifted
        skip_positions(self.backbone, contexts, rng)
        return nullcontext()

    def rate_factor(self) -> float:
        return super().rate_factor() * min(1, math.sqrt(_STEPS_AT_FULL_RATE / self.total))

    def prepare(self, context: Context, request: Request) -> None:
        response = context.tokens[len(request.tokens) :]
        context.labels = label_text(request, self.prompted.vocabulary, response)

    @torch.no_grad()
    def after_step(self) -> None:
        self.scales.clamp_(min=0)


def skip_positions(layout: Layout, contexts: Sequence[Context], rng: random.Random) -> None:
    """A third of the texts skip none."""
    for context in contexts:
        skipped = max(0, rng.randint(-MOST_SKIPPED // 2, MOST_SKIPPED))
        room = (layout.context_length or math.inf) - len(context.tokens)
        context.skipped_positions = int(min(skipped, room))


def curriculum(tasks: Sequence[str], count: int, seed: int) -> list[Problem]:
    """`count` training problems for each task, which take turns. They grow to its hop count.

    Short problems teach most of the table at a fraction of the cost.
    """
    rng = random.Random(f"{seed}/focus")
    ranges = [(family, _shortest(family, hops), hops) for family, hops in map(parse_task, tasks)]
    plan = []
    for index in range(count):
        grown = min(1, (index + 1) / (_GROWING_SHARE * count))
        for family, shortest, longest in ranges:
            most = round(shortest + grown * (longest - shortest))
            plan.append((family, rng.randint(max(shortest, most // 4), most)))
    # A task with too few problems repeats them.
    drawn = {
        (family, hops): itertools.cycle(family.stream(hops, times, "train", seed))
        for (family, hops), times in Counter(plan).items()
    }
    return [next(drawn[task]) for task in plan]


def _shortest(family: Family, longest: int) -> int:
    """A family may have so few short problems that none is in the training split."""
    counts = range(_SHORTEST, longest)
    return next((hops for hops in counts if family.has_problems(hops, 1, "train")), longest)
