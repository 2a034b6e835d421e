"""The answer reader on phrasings written for these tests."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_eval_tcr.alignment.answers import normalise_answer, read_answer, visible_start
from lm_eval_tcr.errors import TcrError

SIDES = ("heads", "tails")
STEPS = "1. Start with 17.\n2. Add 48: 17 + 48 = 65.\n3. Subtract 25: 65 - 25 = 40.\n\n"

SPACES = [
    *("\\;", "\\:", "\\>", "\\ ", "~", "\\quad ", "\\thinspace ", "\\hspace{1mm}", " \\, "),
    *(",\\,", "{,}\\;", "{\\,}", "\\text{,}", "\\text{ }", "\u2007", "\u200a", "'", "&nbsp;"),
]

INTEGERS = [
    # The paper's conclusions (Figures 27 and 29 to 32).
    ("\\[192014 + 978000 = 1170014\\]\n\n**Final Result**\n\\[326 * 3589 = 1170014\\]", "1170014"),
    (STEPS + "So, the final answer is 18.", "18"),
    (
        STEPS + 'Therefore, the final return value (folder_depth) for the "min_operation()" '
        'function with the input "logs" is 4.',
        "4",
    ),
    (STEPS + "Therefore, the total number of fruit items mentioned is 52.", "52"),
    (STEPS + "After checking all events, the function returns the final count, which is 7.", "7"),
    # Bare.
    ("42", "42"),
    (" 1\n", "1"),
    ("**-7**", "-7"),
    ("1,204.", "1204"),
    ("Answer: 12", "12"),
    ("Answer:\n12", "12"),
    ("Answer: 12 apples", "12"),
    ("12 apples", "12"),
    ("Seven.", "7"),
    ("12 * 11 = 132", "132"),
    ("There are 9 fruit items.", "9"),
    ("9 fruit items are mentioned.", "9"),
    ("40\n\nI added and then subtracted.", "40"),
    (STEPS + "40", "40"),
    (STEPS + "4", "4"),
    # Markup.
    (STEPS + "The answer is **40**.", "40"),
    (STEPS + "The answer is *40*.", "40"),
    (STEPS + "The answer is `40`.", "40"),
    (STEPS + "The answer is $40$.", "40"),
    (STEPS + "The answer is **40.", "40"),
    (STEPS + "**Answer:** 40", "40"),
    (STEPS + "**Answer**: 40 items", "40"),
    (STEPS + "### Final Answer\n\n40", "40"),
    (STEPS + "#### Final Answer:\n\\[\n65 - 25 = 40\n\\]", "40"),
    (STEPS + "Final answer:\n$$\n40\n$$", "40"),
    (STEPS + "Final answer:\n```\n40\n```", "40"),
    (STEPS + "Final answer:\n- 40", "40"),
    (STEPS + "Result: 40", "40"),
    (STEPS + "\\boxed{40}", "40"),
    (STEPS + "\\[ \\boxed{\\boxed{40}} \\]", "40"),
    (STEPS + "So we get $\\boxed{40}$.\n\n**Final Answer**\n\\boxed{40}", "40"),
    (STEPS + "First \\boxed{39}, but on reflection \\boxed{40}.", "40"),
    (STEPS + "\\boxed{\\text{40 apples}}", "40"),
    (STEPS + "\\boxed{\\textbf{1{,}040}}", "1040"),
    (STEPS + "\\boxed{65 - 25 = 40}", "40"),
    (STEPS + "The final answer is $\\boxed{40}$. I hope it is correct.", "40"),
    (STEPS + "<answer>\n40\n</answer>", "40"),
    (STEPS + "<ANSWER>The total is 40.</ANSWER>", "40"),
    (STEPS + "<answer>\\boxed{40}</answer>", "40"),
    (STEPS + "<answer>40<answer>", "40"),
    (STEPS + "<answer>40\n", "40"),
    ("-40</answer>", "-40"),
    (STEPS + " 40\n</answer>", "40"),
    (STEPS + "<answer><b>40</b></answer>", "40"),
    (STEPS + "Let me put it in tags: <answer>40</answer>", "40"),
    ("I use <answer>answer here</answer> tags.\n<answer>40</answer>", "40"),
    (STEPS + '{"answer": 40}', "40"),
    ("She has 3 + 4 = 7 left.\n#### 7", "7"),
    ("She has 3 + 4 = 7 left. #### $7.", "7"),
    ("#### 1. Add\n3 + 4 = 7\n#### 2. Conclude\nThe answer is 7.", "7"),
    # Numbers.
    ("The answer is 1,170,014.", "1170014"),
    ("The answer is 1 170 014.", "1170014"),
    ("The answer is 1\\,170\\,014.", "1170014"),
    ("The answer is 1.170.014.", "1170014"),
    ("The answer is 11,70,014.", "1170014"),
    ("The answer is $29.00.", "29"),
    ("The answer is 29.50.", "29.5"),
    ("The answer is \u221212.", "-12"),
    ("The answer is -$12.", "-12"),
    ("The answer is negative 12.", "-12"),
    ("The answer is (-12).", "-12"),
    ("The answer is +012.", "12"),
    ("The answer is -0.", "0"),
    ("The answer is twenty-one.", "21"),
    ("#### 9007199254740993", "9007199254740993"),
    ("The answer is 9,007,199,254,740,993.00.", "9007199254740993"),
    # Conclusions in other words.
    (STEPS + "Thus 17 + 48 - 25 = 40.", "40"),
    (STEPS + "Hence, the product of 326 and 12 equals 3,912.", "3912"),
    (STEPS + "The answer to 17 + 48 - 25 is 40.", "40"),
    (STEPS + "The total number of fruit items mentioned is 52", "52"),
    (STEPS + "In total, 52 fruit items are mentioned.", "52"),
    (STEPS + "So there are a total of 52 fruits in the 10 sentences.", "52"),
    (STEPS + "Therefore, 7 students are busy when queryTime = 4.", "7"),
    (STEPS + "Therefore, the function returns 7 for queryTime = 4.", "7"),
    (STEPS + "Therefore, the count for queryTime = 4 is 7.", "7"),
    (STEPS + "Since queryTime is 4, the final count is 7.", "7"),
    (STEPS + "The function will return 7.", "7"),
    (STEPS + "The total after all 3 steps is 40.", "40"),
    (STEPS + "So 40 is the answer.", "40"),
    (STEPS + "4. Therefore, the result is 40.", "40"),
    ("1. Add 3 and 4.\n2. The final answer is 7.", "7"),
    # Remarks afterwards.
    (STEPS + "The answer is 40. Let me know if I made a mistake in these 3 steps!", "40"),
    (STEPS + "The answer is 40, which is 25 less than 65.", "40"),
    (STEPS + "The answer is 40 (not 41).", "40"),
    (STEPS + "The answer is 40 (65 - 25).", "40"),
    (STEPS + "The answer is 40, not 41.", "40"),
    (STEPS + "The answer is 40. If we had added 25, the answer would be 90.", "40"),
    (STEPS + "The answer is 40. Without the last step, the answer would be 65.", "40"),
    (STEPS + "Therefore, the total is 40. Note that there are 3 steps.", "40"),
    (STEPS + "Therefore, the total is 40.\n\nCheck: 40 + 25 = 65.", "40"),
    (STEPS + "Therefore, the total is 40.\n\nNow you know how to do it!", "40"),
    (STEPS + "The answer is 40. The answer is 40. The answer is 4", "40"),
    ("The answer is 40.\n\nExplanation:\n" + STEPS, "40"),
    ("The total is 40.\n\n" + STEPS, "40"),
    (STEPS + "The answer is 41. Wait, I made a mistake. Therefore, the total is 40.", "40"),
    (STEPS + "The answer is 40.<|im_end|>\nThe answer is 3.", "40"),
    # Other problems, before and after.
    (STEPS + "So the answer is 40.\n\nProblem:\n1 + 1 = ?\n\nAnswer:\nSo the answer is 2.", "40"),
    ("40\n\nQ: What is 1 + 1?\nA: The answer is 2.", "40"),
    (STEPS + "The answer is 40.\n\n**Question 2:** 1 + 1?\nThe answer is 2.", "40"),
    (
        STEPS + "The answer is 40.\n\nNow let's try another problem. 1 + 1 = 2. The answer is 2.",
        "40",
    ),
    (
        "Problem:\n1 + 1\nAnswer:\nThe answer is 2.\n\nProblem:\n3 + 4\nAnswer:\nThe answer is 7.",
        "7",
    ),
    ("In the example, the answer is 2. Here, 3 + 4 = 7. So the answer is 7.", "7"),
    ("Example: 1 + 1 gives <answer>2</answer>.\n\n3 + 4 = 7\n<answer>7</answer>", "7"),
    (
        "The example's answer is \\boxed{2}. Now for your problem: 3 + 4 = 7, so the total is 7.",
        "7",
    ),
    # Thinking.
    ("<think>The answer is 3.</think>\nThe answer is 4.", "4"),
    ("The answer is \\boxed{3}.\n</think>\n\n4", "4"),
    ("<think>3 + 1 = 4\n<answer>4</answer>", "4"),
    ("<think>a</think>The answer is 4.\nProblem:\nx\n<think>b</think>The answer is 5.", "4"),
]

NO_INTEGER = [
    "",
    " \n",
    "I can't tell.",
    STEPS,
    STEPS + "So, the final answer is",
    STEPS + "The final answer is:\n",
    STEPS + "The answer is 1,17",
    STEPS + "The answer is 1,",
    STEPS + "The answer is 65 -",
    STEPS + "The answer is 65 - 25",
    STEPS + "The answer is 65 - 25 =",
    STEPS + "The answer is **4",
    STEPS + "\\boxed{4",
    STEPS + "<answer>4",
    STEPS + "**Final Result**\n\\[326 * 3589 = 11700",
    STEPS + "After checking all 10 events",
    STEPS + "The answer is 40 or 41.",
    STEPS + "The answer is not 40.",
    STEPS + "The answer is 1/2.",
    STEPS + "The answer is 1.2e6.",
    STEPS + "The answer is 1.17 \\times 10^6.",
    STEPS + "The answer is 1.17 million.",
    STEPS + "\\boxed{\\frac{1}{2}}",
    STEPS + "Is the answer 40?",
    "1. 0 + 1 = 1\n2. 1 + 2 = 3\n3",
    "1. 0 + 1 = 1\n\n2. 1 + 2 = 3\n\n3.",
    "Let us find the final answer:\n\n1",
    "Answer:\n17 + 48 = 65\n65 - 25 = 40",
    "17 + 48 = 65\n65 - 25 = 40",
    "Add 48. So the total is 65.\nAdd 1. So the total is 66.",
    "17 + 48 = 65. So the result is 65.\nNext, subtract 25",
    "The running total is 65.",
    "1. 17 + 48 = \\boxed{65}\n2. 65 - 25 = 40\n3. 40 +",
    "Adding these together:\n206484\n2753120",
    "Adding these together:\n206484",
    "I need to add 31 and 58.\n\n31",
    "3 + 4 = 7\n7",
    "3 + 4 = 7\nFinally, add 2 to the result:\n7",
    "3 + 4 = 7\nFinally, add 2 to 7: 7",
    "31 * 2 = 62\nSo 31 * 20 = 620",
    "The answer is 41. Wait, that's wrong. 17 + 48 = 65, and 65 -",
    STEPS + "Problem:\n1 + 1 = ?\n\nAnswer:\nSo the answer is 2.",
    "<think>The answer is 4.",
    "<think>The answer is 4.</think>",
    "<think>The answer is 4.</think>\n1. Start with 4.",
]

LETTERS = [
    ("Therefore, the answer is 'nddoberhdl'.", "nddoberhdl"),
    ("Therefore, the answer is \u2018nddo\u2019.", "nddo"),
    ("Therefore, the answer is 'n'.", "n"),
    ("The answer is 'the'.", "the"),
    ("The answer is **NDDO**.", "nddo"),
    ("The answer is nddo", "nddo"),
    ("The answer is n-d-d-o.", "nddo"),
    ('The answer is "n d d o".', "nddo"),
    ('The answer is "n", "d", "d", "o".', "nddo"),
    ("The answer is:\n\nnddo", "nddo"),
    ('"nddo" is the answer.', "nddo"),
    ("\\boxed{\\text{nddo}}", "nddo"),
    ("nddo", "nddo"),
    ("Nddo.", "nddo"),
    ("let", "let"),
    ('"to"', "to"),
    ('The letters are "n" and "d". Joined, they spell "nd."', "nd"),
    ('The letters are "n" and "d", which gives "nd" when put together.', "nd"),
    ('The letters are "n" and "d". That makes "nd".', "nd"),
    ('The letters are "n" for garden and "d" for sound, so the combination is "nd".', "nd"),
    ('If we take one letter, which is "n", and the next, which is "d", we get "nd".', "nd"),
    ('The answer is "n", which is lowercase.', "n"),
    ('The result is "nd". "Concatenate" means to link things together.', "nd"),
    ('The result is "nd". Strings are joined in order, for example "a" and "b" form "ab".', "nd"),
    ('Concatenating the last letters of "garden sound" results in "nd".', "nd"),
    ('The result is "nd" for the words "garden sound".', "nd"),
    ('Combined: "n" + "d" = "nd".', "nd"),
    ("Putting them together, we get: nd.", "nd"),
    ('The result is "nd". The word "sound" was the last.', "nd"),
    ('The result is "nd", which is not a word.', "nd"),
    ('The answer is "nd". I hope the answer is correct.', "nd"),
    ('The new word formed from "garden sound" is "nd".', "nd"),
    ("The first is 'n' and finally the second is 'd'. Join them and you get 'nd'.", "nd"),
    ("So the final letter is 'd'. Joined, they form 'nd'.", "nd"),
    ('My answer is "nx". Therefore, the answer would be "nd".', "nd"),
    ('Joining them would result in the word "nd".', "nd"),
    ('The letters are "n" and "d".\n"n" + "d" = "nd"', "nd"),
    ('The answer is "nd do".', "nddo"),
    ("The answer is 'nddob erhdl'.", "nddoberhdl"),
    ("The answer is **n ddo**.", "nddo"),
    ("\\boxed{\\text{nddob erhdl}}", "nddoberhdl"),
    ("\\boxed{n\\,d\\;d~o}", "nddo"),
    ("<answer>nd-do</answer>", "nddo"),
    ('The answer is "nd" + "do".', None),
    ("The answer is not yet in.", None),
    ('The answer is "not sure".', None),
    ("\\boxed{your final answer}", None),
    ("Let", None),
    ("Could", None),
    ("Joining the letters gives us", None),
    ("Let us concatenate the last letters one by one.", None),
    ("Therefore, the answer is 'ndd", None),
    ("The last letter of 'garden' is 'n'.", None),
    ("The last letter of 'garden' is 'n'. The current concatenating result is 'n'.", None),
    ('So the last letters are "n", "d", "d"', None),
    ('Take the last letters of the words in "garden" and concatenate them.', None),
    ("The answer is as follows:", None),
]

COIN = [
    (
        "After going through each step, we see that the coin ends up heads up after the last "
        "flip by Ethan. Therefore, the coin is heads up.",
        "heads",
    ),
    ("After going through each step, we see that the coin ends up tails up.", "tails"),
    ("We see that the coin ends up heads up. Therefore, the coin is tails up.", "tails"),
    ("Tails", "tails"),
    ("**Heads up.**", "heads"),
    ("Tails up.\n\nIt starts heads up and is flipped once.", "tails"),
    ("The coin is tails up.", "tails"),
    ("The coin is tails up", "tails"),
    ("It was flipped 3 times. The coin is tails up.", "tails"),
    ("1. The coin starts heads up.\n2. Ann flips it.\n\nThe coin is now tails up.", "tails"),
    ("The answer is: tail side up", "tails"),
    ("\\boxed{\\text{Tails Up}}", "tails"),
    ("Is it heads up or tails up? The answer is heads up.", "heads"),
    ("So, asked whether it is heads up or tails up, we find it heads up.", "heads"),
    ("Therefore, the coin is tails up, not heads up.", "tails"),
    ("Therefore, the coin is not heads up but tails up.", "tails"),
    ("Therefore, the coin is not heads up.", "tails"),
    ("Therefore, the coin is tails up, although it starts heads up.", "tails"),
    ("The coin starts heads up and ends up tails up.", "tails"),
    ("Therefore, the coin that starts heads up is tails up.", "tails"),
    ("Since it started heads up and was flipped once, the coin is finally tails up.", "tails"),
    ("So the coin is tails up because two flips would leave it heads up.", "tails"),
    ("Therefore, it went from heads to tails.", "tails"),
    ("Therefore, the coin is heads down.", "tails"),
    ("Tails down", "heads"),
    ("Is the coin finally heads up or tails up?", None),
    ("We must find if the coin is finally heads up or tails up.", None),
    ("Therefore, the coin is either heads up or tails up.", None),
    ("Therefore, the coin is heads up or", None),
    ("Therefore, the coin is neither heads nor tails.", None),
    ("Heads or tails", None),
    ("The coin starts heads up.", None),
    ("The coin is initially heads up.", None),
    ("The coin starts heads up. Ann flips it. (Coin becomes tails up.)", None),
    ("Ann flips. The coin is tails up. Bob flips. The coin is heads up.", None),
    ("1. Ann flips. So the coin is tails up.\n2. Bob flips. So the coin is heads up.", None),
]

WORDS = [
    ("The answer is the Red Ball.", "red ball"),
    ("1. Ann and Bob swap.\n\nTherefore, Ann has the red ball.", "red ball"),
    ("\\boxed{\\text{red ball}}", "red ball"),
    ("red ball", "red ball"),
    ("The answer is [cup,ball, pen].", "cup ball pen"),
    ("The answer is ['cup', 'ball', 'pen'].", "cup ball pen"),
    ("Let us track the objects step by step.", None),
    ("1. Ann has the red ball.\n2. Ann and Bob", None),
]


@pytest.mark.parametrize(("response", "expected"), INTEGERS + [(r, None) for r in NO_INTEGER])
def test_integers(response, expected):
    assert read_answer(response, "integer") == expected
    assert read_answer(response.replace("\n", "\r\n"), "integer") == expected


@pytest.mark.parametrize(("response", "expected"), LETTERS)
def test_letters(response, expected):
    assert read_answer(response, "letters") == expected


@pytest.mark.parametrize(("response", "expected"), COIN)
def test_choices(response, expected):
    assert read_answer(response, "choice", SIDES) == expected


@pytest.mark.parametrize(("response", "expected"), WORDS)
def test_words(response, expected):
    assert read_answer(response, "text") == expected


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("frame", ["So it is \\[\\boxed{%s}\\]", "The answer is $%s$.", "#### %s"])
def test_any_space_may_group_digits(space, frame):
    assert read_answer(frame % space.join(["-4", "051", "600"]), "integer") == "-4051600"


def test_part_of_an_oddly_spaced_number_is_no_answer():
    assert read_answer("The answer is $40\\;51$.", "integer") is None


def test_the_quoted_words_of_the_question_are_no_spaced_answer():
    question = 'Take the last letters of the words in "garden sound" and concatenate them.'
    response = 'The result is "nd". So we are through with "garden sound".'
    assert read_answer(response, "letters", question=question) == "nd"


def test_a_choice_may_be_the_start_of_another():
    choices = ("Red", "Red Ball", "blue")
    assert read_answer("The answer is the red ball.", "choice", choices) == "red ball"
    assert read_answer("The answer is red.", "choice", choices) == "red"
    assert read_answer("The answer is not red.", "choice", choices) is None


def test_integers_longer_than_python_converts_are_exact():
    digits = "1234567890" * 1000 + "1"
    assert read_answer(f"So the answer is {digits}.", "integer") == digits
    assert read_answer(f"\\boxed{{-{digits}}}", "integer") == f"-{digits}"


def test_the_question_tells_a_restated_problem_from_an_invented_one():
    response = "Problem:\n3 + 4 = ?\nThe answer is 7.\n\nProblem:\n1 + 1 = ?\nThe answer is 2."
    assert read_answer(response, "integer", question="3 + 4 = ?") == "7"
    assert read_answer(response, "integer", question="1 + 1 = ?") == "2"


def test_an_equation_concludes_only_if_it_repeats_the_question():
    question = "12 * 34 = ? please think step-by-step."
    working = "12 * 4 = 48\n12 * 30 = 360\n"
    assert read_answer(working + "12 \u00d7 34 = 408", "integer", question=question) == "408"
    assert read_answer(working + "112 * 34 = 3808", "integer", question=question) is None
    assert read_answer(working, "integer", question=question) is None
    assert read_answer("I split it up.\n12 * 34 = 12", "integer", question=question) is None
    assert read_answer("12 * 4 = 48", "integer", question=question) is None


@pytest.mark.parametrize(
    ("target", "kind", "expected"),
    [
        ("1,204", "integer", "1204"),
        ("29.0", "integer", "29"),
        ("2 + 2 = 4 in all.\n#### 1234567890123456.", "integer", "1234567890123456"),
        ("1,23", "integer", None),
        ("1.23E+15", "integer", None),
        ("many", "integer", None),
        ("Let", "letters", "let"),
        ("Heads up", "choice", "heads"),
        ("edge", "choice", None),
        ("The Red  Ball", "text", "red ball"),
    ],
)
def test_targets(target, kind, expected):
    assert normalise_answer(target, kind, SIDES) == expected


@pytest.mark.parametrize(
    ("response", "visible"),
    [
        ("plain", "plain"),
        ("<think>a</think>b", "b"),
        ("a</think>b", "b"),
        ("a</think>b</think>c", "c"),
        ("[THINK]a[/THINK]b", "b"),
        ("<think>a", None),
        ("<think>a</think>b<think>c", None),
    ],
)
def test_visible_start(response, visible):
    start = visible_start(response)
    assert (None if start is None else response[start:]) == visible


def test_an_unknown_kind_is_named():
    with pytest.raises(TcrError, match="'float'"):
        read_answer("1", "float")


PIECES = [
    *("The answer is ", "Therefore, ", "Answer:", "\\boxed{", "}", "<answer>", "</answer>", "####"),
    *("</think>", "Problem:", "\n", "\n\n", " ", "1", "1. ", ",", ".", "=", "-", "**", "'", '"'),
    *("heads", "not ", "ab", "(", ")", "\ue000", "7\ue001", "\u0663", "\u00b2", "\u0130", ":"),
]
KINDS = ("integer", "letters", "choice", "text")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(KINDS))
def test_any_text_gives_nothing_or_a_normalised_answer(response, kind):
    answer = read_answer(response, kind, SIDES)
    assert answer is None or normalise_answer(answer, kind, SIDES) == answer


def calls_to_read(response, kind):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        read_answer(response, kind, SIDES)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "unit", ["The answer is:\n1\n", "So it is 'a'. ", "1. final x = 2\n", "\\boxed{1} ", "Q: a\n"]
)
def test_work_grows_linearly_on_loops(unit, kind):
    calls_to_read(unit, kind)  # compiles the patterns
    assert calls_to_read(unit * 400, kind) < 4.5 * calls_to_read(unit * 100, kind)


def test_an_accent_that_is_stored_apart_stays_on_its_letter():
    assert read_answer("The answer is 'e\u0308v'.", "letters") == "\u00ebv"


@pytest.mark.parametrize(
    ("text", "kind", "answer"),
    [
        ("Joining the 'n' from Ben, and the 'y' from Amy, will give you 'ny'.", "letters", "ny"),
        ("Joining starts with the 'n' from Ben, and the", "letters", None),
        ("They are 'n' and 'y'. Joining them results in the output of 'ny'.", "letters", "ny"),
        ("Ben: n\nAmy: y\nConcatenated: **ny**", "letters", "ny"),
        (STEPS + "**Return value: 2**", "integer", "2"),
        (STEPS + "There are 4 kinds of fruit, and 25 items in total.", "integer", None),
        ("17 + 48 = 65; 65 - 25 = 40", "integer", "40"),
        ("(17 + 48) - 25 + 9\n= 65 - 25 + 9\n= 40 + 9\n= 49", "integer", "49"),
        ("(17 + 48) - 25 + 9\n= 65 - 25 + 9\n= 40", "integer", None),
    ],
)
def test_a_part_of_the_working_is_not_taken_for_the_answer(text, kind, answer):
    assert read_answer(text, kind, question="17 + 48 - 25 + 9 = ?") == answer
