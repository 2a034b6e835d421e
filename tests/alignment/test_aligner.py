"""Known verdicts on edits of the paper's figures. In `new`, <<...>> marks the expected span."""

import re

import pytest

from lm_eval_tcr.alignment import Reader
from lm_eval_tcr.testing import corruptions
from tests.alignment.by_template import align
from tests.alignment.styles import STYLES
from tests.problems.figures import BUILT_IN, figure


def edited(name, old, new):
    """The figure's solution with one edit; "..." at the end of `old` takes the rest with it."""
    problem = figure(name)
    head, found, tail = problem.solution.partition(old.removesuffix("..."))
    assert found
    marked = head + new + ("" if old.endswith("...") else tail)
    span = marked.find("<<"), marked.find(">>") - 2
    return problem, marked.replace("<<", "").replace(">>", ""), span


ERRORS = [
    ("parity_nl", "starts heads", "starts <<tails>>", 1, 0),
    ("parity_nl", "3. Daniel", "3. <<Ethan>>", 2, 2),
    (
        "parity_nl",
        "3. Daniel flips the coin. (Coin becomes tails up.)\n4. Carter",
        "3. <<Carter>>",
        2,
        2,
    ),
    ("parity_nl", "3. Daniel flips...", "3. <<Ethan>> flips it over, so it is tails.", 2, 2),
    ("parity_nl", "Daniel flips", "Daniel <<does not flip>>", 3, 2),
    ("parity_nl", "remains heads", "<<becomes>> tails", 4, 1),
    ("parity_nl", "remains heads", "remains **<<Tails>>**", 4, 1),
    ("parity_nl", "becomes tails", "<<remains>> heads", 5, 2),
    ("parity_nl", "11. Ethan...", "\n<<So the coin is tails>> up.", 6, 10),
    (
        "parity_nl",
        "\n\nAfter",
        "\n<<12. Ethan flips the coin. (Coin becomes tails up.)>>\n\nAfter",
        7,
        11,
    ),
    ("parity_nl", "ends up heads", "ends up <<tails>>", 8, 10),
    ("parity_nl", "coin is heads", "coin is <<tails>>", 8, 10),
    (
        "parity_nl",
        "After going...",
        "So the coin ends up <<tails>> up. Thus the coin is heads up.",
        8,
        10,
    ),
    ("mdm", "of 326 and", "of <<327>> and", 1, 0),
    ("mdm", "tens place of 3589", "tens place of <<358>>", 1, 2),
    ("mdm", "326 * 3589 =", "326 * <<3,598>> =", 1, 4),
    ("mdm", "**Final...", "Therefore, 326 x <<3598>> = 1170014.", 1, 4),
    ("mdm", "by 8", "by <<5>>", 2, 2),
    ("mdm", "326 * 8", "326 \\times <<5>>", 3, 2),
    ("mdm", "= 2608", "= <<2,618>>", 4, 2),
    ("mdm", "hundreds place", "<<ten-thousands>> place", 5, 3),
    ("mdm", "2 places", "<<3>> places", 5, 3),
    ("mdm", "[163000", "[<<16300>>", 5, 3),
    ("mdm", "4: Multiply...", "4: <<Add all the results together**\n\\[2934 + 26080\\]>>", 6, 4),
    ("mdm", "5: Add...", "5: <<Multiply 326 by 0 (millions place of 3589)**>>\nOh.", 7, 5),
    ("mdm", "+ 163000 +", "+ <<16300>> +", 8, 4),
    ("mdm", "2934 + 26080 + 163000 + 978000", "<<2934 + 26080 + 163000>>", 8, 4),
    ("mdm", "[29014 +", "[<<29104>> +", 8, 4),
    ("mdm", "3589 = 1170014", "3589 = \\boxed{<<1{,}170{,}015>>}", 8, 4),
    ("mdm", "= 192014", "= <<192104>>", 9, 4),
    ("llc", "'garden'", "'<<valid>>'", 1, 1),
    ("llc", "'sound' is 'd'", "'sound' is \u201c<<n>>\u201d", 2, 2),
    ("llc", "'ndd'", "'<<dnd>>'", 3, 3),
    ("llc", "'ndd'", "'<<n, d>>'", 3, 3),
    ("llc", "answer is 'nddoberhdl'", "answer is '<<nddoberhd>>'", 3, 10),
    ("llc", "10. The...", "\n<<Therefore, the answer is 'nddoberhd'.>>", 4, 10),
    ("llc", "\n\nTherefore...", "\n<<11. The last letter of 'hotel' is 'l'.>>", 5, 11),
    ("moas", "with 17", "with <<48>>", 1, 1),
    ("moas", "17 + 48", "17 + <<84>>", 1, 2),
    ("moas", "Add 48", "<<Subtract>> 31", 2, 2),
    ("moas", "Add 48", "Add <<84>>", 2, 2),
    ("moas", "65 - 25", "<<35>> - 25", 3, 3),
    ("moas", "So, the final...", "**Final answer:**\n\\[\n\\boxed{<<\u221218>>}\n\\]", 3, 10),
    ("moas", "65 - 25", "65 <<+>> 25", 4, 3),
    ("moas", "= 139.", "= <<129>>.", 5, 4),
    ("moas", "= 139.", "= <<139.5>>.", 5, 4),
    ("moas", "10. Subtract...", "<<The answer is 106.>>", 6, 10),
    ("moas", "\n\nSo...", "\n<<11. Add 5: 18 + 5 = 23.>>", 7, 11),
    ("clf", "'d1/'", "'<<d2/>>'", 1, 1),
    ("clf", "'../'", "'<<./>>'", 1, 3),
    ("clf", "depth = 0.", "depth = <<1>>.", 2, 0),
    ("clf", "= 1 + 1", "= <<0>> + 1", 2, 2),
    ("clf", "= 3. (no", "= <<2>>. (no", 2, 6),
    ("clf", "1 + 1 = 2", "1 + 1 = <<1>>", 3, 2),
    ("clf", "max(0, 1)", "max(0, <<2>>)", 3, 3),
    ("clf", "3. (no change)", "<<folder_depth + 1 = 3 + 1 = 4>>.", 3, 6),
    ("clf", "folder_depth + 1 = 1 + 1 = 2.", "<<1. (no change)>>", 3, 2),
    ("clf", "11. **Op...", "\n<<So the answer is 4.>>", 4, 10),
    (
        "clf",
        "\n\nTherefore...",
        "\n<<12. **Operation './':** folder_depth = 4. (no change)>>",
        5,
        11,
    ),
    ("clf", '"logs" is 4', '"logs" is <<3>>', 6, 10),
    ("clf", "\nSo the answer is 4", "\n\nThus, the answer is <<5>>", 6, 10),
    ("nums", "4 + 1 = 5", "<<4 + 0 = 4>>", 6, 6),
    ("clf", "answer is 4", "answer is <<3>>", 6, 10),
    ("objc", "Alessia got", "<<Lila>> got", 1, 1),
    ("objc", "Gregory picked", "<<Mary Ann>> picked", 1, 2),
    ("objc", "picked up 6", "<<got>> 6", 2, 2),
    ("objc", "6 watermelons", "<<seven>> lemons", 2, 2),
    ("objc", "6 watermelons", "6 <<star fruits>>", 2, 2),
    ("objc", "4 + 6", "4 + <<7>>", 2, 2),
    ("objc", "10 + 4", "<<20>> + 4", 3, 3),
    ("objc", "Therefore...", "In total, there are <<53>> fruits.", 3, 10),
    ("objc", "= 17", "= <<18>> fruits", 4, 4),
    (
        "objc",
        "11. **Sen...",
        "\n<<Therefore, the total number of fruit items mentioned is 44.>>",
        5,
        10,
    ),
    ("objc", "\n\nTherefore...", "\n<<12. **Sentence:** Al got 2 figs.>>", 6, 11),
    ("nums", "startTime[0] = 1", "startTime[0] = <<5>>", 1, 1),
    ("nums", "endTime[1]", "endTime[<<2>>]", 1, 2),
    ("nums", "[2, 8]", "[<<8>>, 8]", 2, 2),
    ("nums", "8], 4", "8], <<5>>", 2, 2),
    ("nums", "2 + 1 = 3", "<<1>> + 1 = 3", 3, 3),
    ("nums", "which is 7", "which is <<6>>", 3, 10),
    ("nums", "3 + 1 = 4", "3 + 1 = <<3>>", 4, 4),
    ("nums", "not within", "<<within>>", 5, 5),
    ("nums", "4 + 1 = 5", "<<4>>", 6, 6),
    ("nums", "**count**: 4.", "**count**: <<4 + 1 = 5>>.", 6, 5),
    ("nums", "10. start...", "\n<<The final count is 6.>>", 7, 10),
    ("nums", "\n\nAfter...", "\n<<11. startTime[10] = 4, endTime[10] = 9.>>", 8, 11),
]


@pytest.mark.parametrize(("name", "old", "new", "number", "hop"), ERRORS)
def test_first_error(name, old, new, number, hop):
    problem, response, span = edited(name, old, new)
    error = align(problem, response).error
    assert (error.type, error.hop, (error.start, error.end)) == (number, hop, span)
    assert error.found == response[error.start : error.end]


STATUSES = [
    ("correct", "parity_nl", "flip by Ethan", "flip by Daniel"),
    ("correct", "parity_nl", "1. The coin starts heads up.\n", ""),
    ("correct", "parity_nl", "(Coin becomes tails up.)", "The coin becomes tails."),
    ("correct", "parity_nl", "After going...", "12. So, the coin is **heads up**."),
    (
        "correct",
        "parity_nl",
        "Let's",
        "Plan:\n1. Read.\n2. Count.\n\nThe coin starts to spin. Let's",
    ),
    ("correct", "parity_nl", "The coin starts", "Initially, the coin is"),
    ("correct", "parity_nl", "the coin. (Coin becomes", "the coin. (Coin is now"),
    ("correct", "mdm", "Perform the addition step-by-step", "Now sum them"),
    ("correct", "mdm", "Add all the results together", "Add the results"),
    ("correct", "clf", "folder_depth + 1 = 0 + 1", "0 + 1"),
    ("correct", "clf", "max(0, 1) = 1", "max(0, 2 - 1) = 1"),
    ("correct", "nums", "**count**: 4.", "**count**: 4 + 0 = 4."),
    ("correct", "nums", "After...", "The query time is 4, and 7 hold it. So the final value is 7."),
    ("off_template", "clf", "folder_depth + 1 = 1 + 1 = 2.", "2."),
    ("correct", "mdm", "1 place", "1 places"),
    ("correct", "mdm", "units place", "ones place"),
    ("correct", "mdm", "**Final...", "So, the product of 326 and 3589 is **1,170,014**."),
    ("correct", "llc", "'ndd'", '"n d d"'),
    ("correct", "llc", "of 'sound'", "of the word 'sound'"),
    ("correct", "llc", "concatenating result", "concatenated result"),
    ("correct", "llc", "answer is 'ndd", "answer is the string 'ndd"),
    ("correct", "moas", "= 65.", "= 65.00, as expected."),
    ("correct", "moas", "So, the final...", "<answer>18</answer>"),
    ("correct", "moas", "is 18.", "is 18. With 89 instead, the final answer is 17."),
    ("correct", "clf", "min_operation(", "min_operations("),
    ("correct", "clf", "3. (no change)", "3."),
    ("correct", "objc", "6 watermelons", "six watermelons"),
    ("correct", "objc", " **Current", "\n   - **Current"),
    ("correct", "moas", "1. Start with 17.\n2.", "1."),
    ("off_template", "moas", "1. Start with 17.\n2. Add 48: 17", "1. Add 48: 18"),
    ("correct", "nums", "times:", "times. No. of events: 10."),
    ("correct", "clf", "folder_depth = 3. (no change)", "No change."),
    ("correct", "nums", "2. startTime", "**Event 2:** startTime"),
    ("correct", "llc", "letter of 'sound' is", "letters of 'sound' are"),
    ("correct", "objc", "is 0.\n", "is 0.\n\nNow, let's go through it:\n"),
    ("correct", "mdm", "Shift this result 0 places to the left", "No change"),
    ("correct", "parity_nl", "Let's", "The coin is initially heads up. Then Al flips.\n\nLet's"),
    (
        "off_template",
        "moas",
        "1. Start...",
        "So, the final answer is 5.\n\nMore:\n1. Start with 3.",
    ),
    ("off_template", "nums", "0 + 1 = 1", "1"),
    ("incomplete", "moas", "Certainly...", ""),
    ("incomplete", "moas", "Certainly...", "Sure, let me"),
    ("incomplete", "moas", "Certainly...", "Sure!"),
    ("incomplete", "moas", "Certainly...", "That is long. Here is the working:\n\nSta"),
    ("off_template", "moas", "Certainly...", "lol"),
    ("off_template", "moas", "Certainly...", "I cannot help with that. Let me know of more."),
    ("off_template", "moas", "1. Start...", "17 + 48 - 25 = ?"),
    ("incomplete", "moas", "= 139...", "= 13"),
    ("incomplete", "moas", "So, the final...", "Putting it all"),
    ("incomplete", "moas", "Certainly", "<think>Certainly"),
    ("off_template", "moas", "Certainly...", "The answer is 18."),
    ("off_template", "moas", "Certainly...", "17 + 48 = 65\n65 - 25 = 41\nSo 41."),
    (
        "off_template",
        "moas",
        "Certainly...",
        "The answer is 5.\n\nProblem:\n3 + 4\n\n1. Start with 3.",
    ),
    ("off_template", "moas", "10. Subtract...", "Finally, 106 - 88 = 18, so the answer is 18."),
    ("off_template", "moas", "4. Add 99", "So the total is 40.\n4. Add 99"),
    ("off_template", "moas", "\n\nSo...", "\n11. Now double it.\nSo, the final answer is 36."),
    ("off_template", "moas", "17 + 48 = 65", "17 + 48 = 60 + 5 = 65"),
    ("off_template", "objc", "4 + 6 = 10", "10"),
    ("off_template", "parity_nl", "becomes tails up", "becomes tails down"),
    ("off_template", "clf", "folder_depth = 3. (no change)", ""),
    ("off_template", "objc", "6 watermelons", "6 large watermelons"),
    ("off_template", "llc", "'nd'", "'n' + 'd'"),
    ("off_template", "mdm", "\\[192014 + 978000 = 1170014\\]\n", ""),
]


@pytest.mark.parametrize(("status", "name", "old", "new"), STATUSES)
def test_status_without_an_error(status, name, old, new):
    problem, response, _ = edited(name, old, new)
    result = align(problem, response)
    assert (result.status, result.error) == (status, None)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("style", STYLES)
def test_style_changes_no_verdict(name, style):
    problem = figure(name).family.draw(3, 0)
    result = align(problem, STYLES[style](problem.solution))
    assert (result.status, result.answer) == ("correct", problem.answer)
    for case in corruptions(problem):
        response = STYLES[style](case.response)
        error = align(problem, response).error
        assert error and (error.type, error.hop) == (case.type.number, case.hop), response
        assert error.found == response[error.start : error.end]
        if case.expected:
            wrong = case.response[case.start : case.end]
            assert re.sub(r"\W", "", error.found.lower()) == re.sub(r"\W", "", wrong.lower())


def test_the_answer_is_scored_apart_from_the_chain():
    problem, response, _ = edited("moas", "= 139.", "= 129.")
    invented = "\n\nProblem:\n1 + 2 = ?\n\nAnswer:\nSo, the final answer is 3."
    result = align(problem, response + invented)
    assert (result.status, result.answer, result.answer_correct) == ("error", "18", True)
    cut = align(problem, response.partition("So,")[0] + invented)
    assert (cut.answer, cut.answer_correct) == (None, False)


@pytest.mark.parametrize("result", ["139", "129"])
@pytest.mark.parametrize(
    ("tail", "answer"),
    [
        ("Wait, I made a mistake. The answer is 37.", "37"),
        ("That's wrong. So, the final answer is 37.", "37"),
        ("Wait, I made a mistake. Let me start ag", None),
        ("Tell me if you think that's wrong.", "18"),
        ("Now try your problem.", "18"),
        ("Problem:\n1 + 2 = ?\nI made a mistake. The answer is 3.", "18"),
    ],
)
def test_a_retracted_answer_is_not_scored(result, tail, answer):
    problem, response, _ = edited("moas", "= 139", f"= {result}")
    assert align(problem, f"{response}\n{tail}").answer == answer


@pytest.mark.parametrize(
    ("response", "has_steps"),
    [
        ("18", False),
        (
            "Certainly! Let us solve the equation step by step:\n\nSo, the final answer is 18.",
            False,
        ),
        ("17 + 48 - 25 + 99 - 4 - 85 + 19 + 68 - 31 - 88 = 18", False),
        ("First, 17 + 48 = 65. The answer is 18.", True),
        ("- the gains make 251\n- the losses make 233\nThe answer is 18.", True),
        ("<think>The gains make 251. The losses make 233.</think>The answer is 18.", True),
    ],
)
def test_has_steps(response, has_steps):
    result = align(figure("moas"), response)
    assert (result.answer, result.has_steps) == ("18", has_steps)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("moas", "= 139...", "= 12"),
        ("moas", "= 139...", "= 0"),
        ("moas", "= 139...", "= 13."),
        ("moas", "= 139...", "= 1391"),
        ("moas", "Subtract 25...", "A"),
        ("moas", "\n\nSo...", "\n1"),
        ("parity_nl", "3. Daniel...", "3. Dav"),
        ("parity_nl", "becomes tails...", "becomes h"),
        ("parity_nl", "11. Ethan...", "\nA"),
        ("llc", "'ndd'...", "'nd'"),
        ("llc", "10. The...", "\nTher"),
        ("mdm", "4: Multiply...", "4: A"),
        ("mdm", "5: Add...", "5: M"),
        ("mdm", " + 978000...", "\\"),
        ("clf", "3. (no change)...", "m"),
        ("nums", "4 + 1 = 5...", "4."),
        ("nums", "**count**: 4....", "**count**: 4 + 1"),
    ],
)
def test_doomed_at_the_first_character_that_decides(name, old, new):
    problem, response, _ = edited(name, old, new)
    before = Reader(problem).feed(response[:-1])
    assert (before.doomed, before.feed(response[-1]).doomed) == (False, True)
