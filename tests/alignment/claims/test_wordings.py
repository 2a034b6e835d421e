"""Each response in `wordings/` gets its status, and its error is where the marks are.

They are in the manner of well-known models, and were written and labelled by a model.
"@@" gives a task and its question (or its facts, or Big-GSM's target). "@" gives the status of the
response below it. Guillemets mark the first error, or the one that is taken back.
"""

import json
import re
from pathlib import Path

import pytest

from lm_eval_tcr.runs.judging import Response, find_task, judge
from lm_eval_tcr.storage.records import Place

PATH = Path(__file__).with_name("wordings")


def examples():
    text = "".join(path.read_text("utf-8") for path in sorted(PATH.iterdir()))
    for block in re.split(r"^@@ ", text, flags=re.M)[1:]:
        heading, *parts = re.split(r"\n@ (\w+)\n", block.removesuffix("\n"))
        for status, marked in zip(parts[::2], parts[1::2], strict=True):
            name, _, asked = heading.partition(" ")
            yield pytest.param(name, asked, status, marked, id=f"{name}-{marked[:30]!a}")


@pytest.mark.parametrize(("name", "asked", "status", "marked"), list(examples()))
def test_the_verdict(name, asked, status, marked):
    task, text = find_task(name), re.sub("[«»]", "", marked)
    question = task.family.question_macro(**json.loads(asked)) if asked[0] == "{" else asked
    target = None if task.family else asked
    verdict = judge(Response(Place(PATH, 1), task, str(question), text, target, None))
    span = (marked.index("«"), marked.index("»") - 1) if "«" in marked else None
    spans = [e and (e.start, e.end) for e in (verdict.error, verdict.alignment.retracted)]
    assert verdict.answer_correct or verdict.status != "correct"
    if status == "retracted":
        assert (verdict.status, spans) == ("correct", [None, span])
    else:
        assert (verdict.status, spans) == (status, [span, None])
