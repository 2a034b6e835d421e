"""Each family's thinking markup, whole, cut off, and opened by the prompt."""

import pytest

from lm_eval_tcr.alignment import Follower, Reader
from lm_eval_tcr.alignment.answers import read_answer
from lm_eval_tcr.alignment.thinking import ends_in_thinking, is_marker, left_open, with_opening
from lm_eval_tcr.problems import get_family
from tests.alignment.by_template import align

PROBLEM = get_family("moas").read("20 + 7 - 5 = ? Please think step-by-step.")
DRAFT = PROBLEM.solution.replace("22", "23") + "\nHmm, let me"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
COMMENTARY = "<|end|><|start|>assistant<|channel|>commentary<|message|>The answer is 9."
MARKUP = [
    ("<think>", "</think>", "<|end|>"),
    ("<think>", "</think><response>", "</response>"),
    ("<thinking>", "</thinking>", ""),
    ("<thought>", "</thought>", ""),
    ("[THINK]", "[/THINK]", "</s>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>\n<|begin_of_solution|>", "<|end_of_solution|>"),
    ("<seed:think>", "</seed:think>", ""),
    ("\u25c1think\u25b7", "\u25c1/think\u25b7", ""),
    ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>", ""),
    ("<|channel>thought", "<channel|>", "<turn|>"),
    ("<unused94>thought", "<unused95>", "<end_of_turn>"),
    ("<|channel|>analysis<|message|>", FINAL, "<|return|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final <|constrain|>text<|message|>", ""),
]
WHOLE = [
    *MARKUP,
    ("<|channel|>analysis<|message|>", COMMENTARY + FINAL, ""),
    ("analysis", "assistantfinal", ""),
]


def fed(reader, text, size):
    for at in range(0, len(text), size):
        reader = reader.feed(text[at : at + size])
    return reader


@pytest.mark.parametrize(("opens", "closes", "ends"), WHOLE)
def test_only_what_follows_the_thinking_counts(opens, closes, ends):
    for thinking in (opens + DRAFT + closes, DRAFT + closes.removeprefix(COMMENTARY)):
        bare = thinking + "22" + ends
        assert align(PROBLEM, bare).answer == read_answer(bare, "integer") == "22"
        assert not ends_in_thinking(bare)
        assert align(PROBLEM, thinking + PROBLEM.solution + ends).status == "correct"
        wrong = thinking + "1. Start with 20.\n2. Add 7: 20 + 7 = 28.\n"
        for size in (1, 11, 999):
            assert fed(Reader(PROBLEM), wrong, size).error.start == wrong.rindex("28")
            assert not fed(Follower(PROBLEM.family.grammar), wrong, size).concluded


@pytest.mark.parametrize(("opens", "closes", "ends"), WHOLE)
def test_thinking_that_is_cut_off_has_no_answer(opens, closes, ends):
    for text in (opens + DRAFT, opens + DRAFT + closes[:5], opens + DRAFT + COMMENTARY):
        result = align(PROBLEM, text)
        assert (result.status, result.answer) == ("incomplete", None)
        assert read_answer(text, "integer") is None and ends_in_thinking(text)
    for size in (1, 11):
        assert fed(Reader(PROBLEM), opens + DRAFT, size).status == "incomplete"
        assert not fed(Follower(PROBLEM.family.grammar), opens + DRAFT, size).concluded


@pytest.mark.parametrize(("opens", "closes", "ends"), MARKUP)
def test_thinking_that_the_prompt_opened(opens, closes, ends):
    prompt = f"User: go\nAssistant: {opens}\n"
    assert left_open(prompt) == opens
    cut = with_opening(prompt, DRAFT)
    assert cut == opens + DRAFT == with_opening(prompt, cut)
    assert with_opening(prompt, DRAFT + closes) == DRAFT + closes
    for other in (prompt + closes + "\n\n", f"Think within {opens} tags.\nAssistant:", ""):
        assert (left_open(other), with_opening(other, DRAFT)) == ("", DRAFT)


def test_which_special_tokens_stay_in_the_text():
    kept = ["<think>", "[/THINK]", "<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
    assert all(map(is_marker, [*kept, "<|channel>", "<channel|>", "<unused95>"]))
    dropped = ["<|endoftext|>", "<|im_end|>", "<|return|>", "</s>", "<turn|>", "<unused9>", ""]
    assert not any(map(is_marker, [*dropped, "<|START_RESPONSE|>"]))


@pytest.mark.parametrize("head", ["Analysis", "analysis: ", "analysis of it. ", "My analysisX "])
def test_the_word_analysis_is_no_marker(head):
    text = f"{head}\n{PROBLEM.solution}"
    assert not ends_in_thinking(text)
    assert fed(Reader(PROBLEM), text, 1).status == "correct"


def test_thinking_that_starts_among_the_steps_gives_no_answer():
    text = PROBLEM.solution.replace("So,", "<think>\nSo,")
    result = align(PROBLEM, text)
    assert result.answer is None and result.status != "correct"
    assert not fed(Follower(PROBLEM.family.grammar), text + "\n", 5).concluded
    assert align(PROBLEM, text + "</think>The answer is 21.").answer == "21"


@pytest.mark.parametrize("later", ["<think>So", "<think>Hm.</think>The answer is 3."])
@pytest.mark.parametrize("between", ["\nProblem:\n1 + 2 = ?\n", "<|im_end|>"])
def test_thinking_about_another_problem_hides_nothing(between, later):
    for visible in ("27 - 5 = 22. The answer is 22.", PROBLEM.solution):
        text = visible + between + later
        assert align(PROBLEM, text).answer == read_answer(text, "integer") == "22"
        assert not ends_in_thinking(text)
