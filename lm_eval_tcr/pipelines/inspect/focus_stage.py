"""Which heads focus moves most, and one head's attention over the items before and after."""

from functools import partial

import torch

from lm_eval_tcr.analysis.attention import attention_to_items
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.roles import strongest, top_count
from lm_eval_tcr.correction.bundles import Bundle
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.storage.bundles import FOCUS
from lm_eval_tcr.storage.inspections import FocusedAttention

PROBLEMS = 4


def focused_attention(
    prompted: PromptedModel,
    work: StageRunner,
    bundle: Bundle,
    problems: list[Problem],
    head: Head | None,
) -> FocusedAttention:
    """With no `head`, the one that focus moves most is shown. The problems have one length."""
    unit = f"attention-{bundle.sha256[FOCUS][:12]}"

    def measure() -> dict[str, int]:
        means = {}
        for name, focus in (("before", None), ("after", bundle.focus_tensors())):
            each = map(partial(attention_to_items, prompted, focus=focus), problems)
            means[name] = torch.stack(list(each)).mean(0)
        work.write_tensors(unit, means)
        return {}

    work.write_once(unit, measure)
    maps = work.read_tensors(unit)
    gains = (maps["after"] - maps["before"]).diagonal(dim1=2, dim2=3).mean(2)
    by_head = {str(each): float(gains[each]) for each in prompted.heads}
    shown = head or max(prompted.heads, key=lambda each: by_head[str(each)])
    return FocusedAttention(
        bundle=bundle.name,
        task=problems[0].task,
        problems=len(problems),
        gains=gains.tolist(),
        top=strongest(by_head, top_count(len(by_head))),
        head=str(shown),
        before=maps["before"][shown].tolist(),
        after=maps["after"][shown].tolist(),
    )
