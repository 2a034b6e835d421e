"""What focus is told: where the items lie, and how many steps are written. Nothing else."""

import shutil
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest

from lm_eval_tcr.decoding import labels
from lm_eval_tcr.decoding.prompting import PromptStyle, response_tokens
from lm_eval_tcr.decoding.rows import Row, label_text
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.problems import WORD, families, get_family, items
from lm_eval_tcr.problems.family import Family
from lm_eval_tcr.problems.grammar import Slot
from lm_eval_tcr.problems.items import find_items, stepwise_lists
from lm_eval_tcr.runtime.focus import Part
from tests import tiny

STEPWISE = sorted(set(families()) - {"mdm", "graph_path", "variable_chain"})
SWAPS = Path(__file__).parents[2] / "examples" / "swaps"


def stretches(tokenizer, problem, text=None, **style):
    """The prompt and response, as (part, step, text) for each run of tokens with one label."""
    vocabulary, request = Vocabulary(tokenizer), PromptStyle(**style).request(tokenizer, problem)
    response = response_tokens(vocabulary, request.prompt, text or problem.solution + "\n\n")
    labelled = label_text(request, vocabulary, response)
    pairs = zip(labelled, [*request.tokens, *response], strict=True)
    return [
        (Part(label % len(Part)), label // len(Part), vocabulary.text(*(t for _, t in group)))
        for label, group in groupby(pairs, lambda pair: pair[0])
    ]


def written(tokenizer, request, text):
    row = Row(request, Vocabulary(tokenizer), (), labelled=True)
    for token in response_tokens(row.vocabulary, request.prompt, text):
        row.push(token)
    return row.response()


@pytest.mark.parametrize(
    ("kind", "style"),
    [("qwen", {}), ("phi3", {"chat": True, "system": "Hi."}), ("qwen", {"demonstrations": 0})],
)
@pytest.mark.parametrize("name", STEPWISE)
def test_item_k_and_step_k_have_one_number(name, kind, style):
    problem = get_family(name).draw(11, 0)
    found = stretches(tiny.family_tokenizer(kind), problem, **style)
    steps = [step for step in problem.trace if step.stage == problem.family.grammar.loop]
    for number, step in enumerate(steps, 1):
        (text,) = [text for part, n, text in found if (part, n) == (Part.STEP, number)]
        assert step.text[:-3] in text
        spanned = "".join(text for part, n, text in found if (part, n) == (Part.ITEM, number))
        for fact in stepwise_lists(problem.family):
            item = problem.facts[fact][number - 1]
            values = item.values() if isinstance(item, dict) else [item]
            assert all(str(value).strip("./") in spanned for value in values)
    assert [part for part, *_ in found][-2:] == [Part.CLOSING, Part.NONE]


def test_other_values_and_another_answer_have_the_same_labels(tokenizer, monkeypatch):
    family = get_family("objc")
    first = family.draw(4, 0)
    counts = [f" {sentence['count']} " for sentence in first.facts["sentences"]]
    second = family.read(first.question.replace(counts[0], " 1 "))
    assert second.answer != first.answer
    requests = [PromptStyle().request(tokenizer, problem) for problem in (first, second)]
    assert stepwise_lists(family)
    monkeypatch.setattr(Family, "_solve", None)  # From here on, nothing can be solved.
    vocabulary = Vocabulary(tokenizer)
    response = response_tokens(vocabulary, requests[0].prompt, first.solution)
    one, other = (label_text(request, vocabulary, response) for request in requests)
    assert one == other
    assert len(set(one)) > 10


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda lines: lines, None),
        (lambda lines: [line.replace("heads", "tails") for line in lines], None),
        (lambda lines: [*lines, "", "Problem:", "Anything at all."], None),
        (lambda lines: [*lines[:3], "Wait, let me think.", *lines[3:]], labels.LEFT_TEMPLATE),
        (lambda lines: lines[1:], None),
        (lambda lines: ["Sure! Here is how it goes:", "", *lines[1:]], None),
        (lambda lines: ["Sure! " + lines[0], *lines[1:]], None),
        (lambda lines: ["Hmm. A coin. " * 40, *lines], labels.LEFT_TEMPLATE),
        (lambda lines: ["It is heads.", ""], labels.LEFT_TEMPLATE),
        (lambda lines: [*lines[:3], *lines[2:]], labels.TOO_MANY_STEPS),
    ],
)
def test_a_response_says_where_focus_stood_aside(tokenizer, change, reason):
    problem = get_family("parity_nl").draw(3, 0)
    text = "\n".join(change(problem.solution.split("\n")))
    response = written(tokenizer, PromptStyle().request(tokenizer, problem), text)
    assert response.focus.stood_aside == reason
    focused = tokenizer.decode(response.tokens[: response.focus.tokens])
    assert ("Therefore" in focused) == (reason is None)
    assert "Anything" not in focused


def test_prompts_that_focus_cannot_act_in(tokenizer):
    style, problem = PromptStyle(), get_family("llc").draw(3, 0)
    reworded = replace(problem, question=problem.question.replace("Take", "Take "))
    cases = {
        labels.NO_TEMPLATE: "Any text.",
        labels.NOT_STEPWISE: get_family("mdm").draw(2, 0),
        labels.OTHER_WORDS: reworded,
        labels.NO_ITEMS: get_family("moas").draw(1, 0),
    }
    for reason, prompt in cases.items():
        use = written(tokenizer, style.request(tokenizer, prompt), problem.solution).focus
        assert (use.tokens, use.stood_aside) == (0, reason)


def test_a_users_family_needs_no_code_for_focus(monkeypatch):
    monkeypatch.setenv("TCR_TASK_PATH", str(SWAPS))
    family = get_family("swaps")
    problem = family.draw(3, 0)
    assert stepwise_lists(family) == ("meetings",)
    texts = [problem.question[i.start : i.stop] for i in find_items(family, problem.question)]
    for text, meeting in zip(texts, problem.facts["meetings"], strict=True):
        assert text.endswith("{first} and {second} {action}.".format(**meeting))


def test_a_given_text_is_labelled_as_decoding_labels_it(tokenizer):
    problem = get_family("llc").read(get_family("llc").question_macro(["café", "żółw"]).strip())
    found = stretches(tokenizer, problem)
    assert [n for part, n, _ in found if part == Part.STEP] == [1, 2]


def test_steps_that_take_the_items_in_another_order_get_no_focus(tmp_path, monkeypatch):
    root = Path(__file__).parents[2]
    for folder in ("tasks", "templates", "error_taxonomy"):
        (tmp_path / folder).mkdir()
        for source in (root / folder).glob("llc.*"):
            shutil.copy(source, tmp_path / folder / source.name.replace("llc", "backwards"))
    code = tmp_path / "tasks" / "backwards.py"
    code.write_text(code.read_text().replace("for word in words:", "for word in words[::-1]:"))
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path))
    assert stepwise_lists(get_family("backwards")) == ()


def test_a_step_that_prints_the_whole_list_uses_no_one_item():
    def with_all_words(problem):
        words = [(word, Slot("word", WORD)) for word in problem.facts["words"]]
        steps = [SimpleNamespace(stage=step.stage, pieces=lambda: words) for step in problem.trace]
        return replace(problem, trace=steps)

    examples = [get_family("llc").draw(4, seed) for seed in range(3)]
    assert items._is_stepwise("words", examples)
    assert not items._is_stepwise("words", list(map(with_all_words, examples)))
