"""Wrong families that `tcr check` must refuse, and right ones that only look wrong."""

import re
import shutil

import pytest

from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.discovery import built_in_pack, extra_pack
from lm_eval_tcr.problems.loading import files_of, load_family
from lm_eval_tcr.testing import check_family, contract, oracles, overview
from tests.problems.figures import BUILT_IN
from tests.problems.test_packs import edit, tcr
from tests.testing.packs import CODE, TAXONOMY, TEMPLATE, declaring, edited, swapped

UPDATE = 'stock += event["count"] if delivered else -event["count"]'
SWAP = "held[first], held[second] = held[second], held[first]"
WRONG_SIGN = TEMPLATE, "{{ previous }} - {{ count }}", "{{ previous }} + {{ count }}"
HOPS_CROSSED = swapped(TAXONOMY, "[less_hops]", "[more_hops]")
SHOWN_BEFORE_THE_SWAP = swapped(CODE, "_item=held[first]", "_item=held[second]")


def first_failure(family):
    """Of the checks of values, which are quick."""
    failure = next(contract.value_failures(family, 4), None)
    return failure and f"{failure.property}: {failure.message}"


@pytest.mark.parametrize(
    ("name", "edits", "cause"),
    [
        ("stock", [WRONG_SIGN], r"false equation in '.*: \d+ \+ \d = \d+\.': \d+ should be \d+"),
        (
            "stock",
            [(TEMPLATE, "{{ previous }} - {{ count }}", "max(0, {{ previous }})")],
            "false eq",
        ),
        ("stock", [(CODE, UPDATE, f"{UPDATE}\n        stock += 1")], "false equation"),
        ("stock", [(CODE, UPDATE, "pass")], r"false equation in '.*: (\d+) . \d = \1\."),
        ("stock", [(CODE, "previous = stock", "previous = stock = start")], "state never updates"),
        ("swaps", [(CODE, SWAP, "pass")], "state never updates.* any later step"),
        (
            "swaps",
            [(CODE, "answer=held[", "answer={o['name']: o['item'] for o in owners}[")],
            "state never updates.* the answer",
        ),
        (
            "stock",
            swapped(TAXONOMY, "[previous", "[stock"),
            "stock_copy has the slot stock, which is worked out, and calculation has previous",
        ),
        (
            "stock",
            swapped(TAXONOMY, "[previous, answer]", "[stock]"),
            "stock_copy has the slot stock, which is worked out, and calculation has previous",
        ),
        (
            "stock",
            swapped(TAXONOMY, "[variant]", "[more_hops]"),
            "direction has the slot more_hops",
        ),
        ("stock", HOPS_CROSSED, "more_hops has the slot less_hops, which is a conclusion that"),
        ("swaps", HOPS_CROSSED, "more_hops has the slot less_hops, which is a conclusion that"),
        (
            "swaps",
            [*HOPS_CROSSED, (TAXONOMY, "name: more_hops", "name: extra_step")],
            "extra_step has the slot less_hops",
        ),
        (
            "swaps",
            [
                (TAXONOMY, "name_recall", "first_recall"),
                *swapped(TAXONOMY, "[first,", "[action,")[:1],
                (TAXONOMY, "[action]", "[first]"),
                (TAXONOMY, "\0", "[action,"),
            ],
            "first_recall has the slot action, and action_recall has first",
        ),
    ],
)
def test_a_planted_bug_is_refused_with_no_oracle(tmp_path, name, edits, cause):
    assert re.search(cause, first_failure(edited(tmp_path, name, *edits)))


@pytest.mark.parametrize(
    ("name", "edits", "cause"),
    [
        ("swaps", SHOWN_BEFORE_THE_SWAP, "has first_item = '.*', but step_oracle.. gives '"),
        ("swaps", [(TEMPLATE, "}} {{ action }}. Every", "}} meet. Every")], "leaves out action"),
        ("stock", [(TEMPLATE, "with {{ previous }}", "with some")], "leaves out previous"),
        ("swaps", [(CODE, 'Step("keep", **meeting', 'Step("keep", **meetings[0]')], "at hop [2-9]"),
        ("stock", [(CODE, "**event,", "**event | {'name': 'Zed'},")], "has name = 'Zed'"),
    ],
)
def test_a_step_oracle_finds_what_leaves_the_answer_right(tmp_path, name, edits, cause):
    assert first_failure(edited(tmp_path / "without", name, *edits)) is None
    assert re.search(cause, first_failure(edited(tmp_path, name, *edits, oracles=True)))


def test_a_step_oracle_may_name_the_variant_or_one_macros_slot(tmp_path):
    for due, cause in [("{'variant': 'rise'}", "is the step fall"), ("{'fall.stock': 0}", "falls")]:
        oracle = declaring(f"step_oracle = lambda hop, **facts: {due}")
        assert cause in first_failure(edited(tmp_path / cause, "stock", oracle))


@pytest.mark.parametrize(
    ("name", "slots", "bug"),
    [
        ("stock", "'stock'", (CODE, "answer=stock", "answer=previous if events else stock")),
        (
            "swaps",
            "['first_item', 'second_item']",
            (CODE, "second_item=held[second]", "second_item=held[first]"),
        ),
    ],
)
def test_a_cut_problem_gives_the_running_answer(tmp_path, name, slots, bug):
    running = declaring(f"RUNNING_ANSWER = {slots}")
    assert first_failure(edited(tmp_path / "right", name, running)) is None
    assert "cut after hop 1, the problem has" in first_failure(edited(tmp_path, name, running, bug))


@pytest.mark.parametrize(
    "edits",
    [
        [
            (CODE, UPDATE, f"{UPDATE}\n        stock %= 12"),
            (TEMPLATE, "in stock now?", "in stock now, modulo 12?"),
        ],
        [
            (CODE, UPDATE, "stock //= event['count']"),
            *((TEMPLATE, f"}} {s} {{", "} / {") for s in "+-"),
        ],
        [(CODE, "answer=stock", "answer=stock % 7")],
        [(TAXONOMY, "[previous, answer]", "[answer]"), (TAXONOMY, "[stock]", "[previous, stock]")],
        [
            (TAXONOMY, "[previous, answer]", "[previous, answer, stock]"),
            (TAXONOMY, "[stock]", "[name]"),
            (TAXONOMY, "name, action", "action"),
            (TAXONOMY, "name: calculation", "name: person"),
        ],
        [
            (CODE, "**event,", "**event, best=max(e['count'] for e in events),"),
            (TEMPLATE, "rise(n, name", "rise(n, best, name"),
            (TEMPLATE, "so the stock rises", "and the record = {{ best }}, so the stock rises"),
            (TAXONOMY, "[goods,", "[best, goods,"),
            (TAXONOMY, "[previous, answer]", "[answer]"),
            (TAXONOMY, "[stock]", "[previous, stock]"),
        ],
        [WRONG_SIGN, declaring("WAIVED_CHECKS = ['equations_are_true']")],
        [*HOPS_CROSSED, declaring("WAIVED_CHECKS = 'types_fit_their_slots'")],
    ],
    ids=[
        "modular",
        "floored",
        "derived answer",
        "lumped",
        "all recall",
        "looked up",
        "waived",
        "one waived",
    ],
)
def test_an_unusual_family_is_not_refused(tmp_path, edits):
    family = edited(tmp_path, "stock", *edits)
    assert first_failure(family) is None
    contract.claims_agree_with_the_template(family.draw(6, 0))


def then(line):
    return CODE, UPDATE, f"{UPDATE}\n        {line}"


def asking(words):
    return TEMPLATE, "How many are", f"{words} How many are"


@pytest.mark.parametrize(
    ("name", "edits", "doubt"),
    [
        ("stock", [then("stock %= 45"), asking("The counter shows 45 values.")], "false equation"),
        ("stock", [then("stock = min(stock, 40)"), asking("40 fit in.")], "false equation"),
        (
            "stock",
            [
                (CODE, "if stock >= count", "if True"),
                (CODE, "10, 40", "1, 9"),
                then("stock = max(stock, 0)"),
            ],
            "false equation",
        ),
        (
            "stock",
            [then("stock += 1"), asking("Here a + b = a plus b plus one.")],
            "false equation",
        ),
        (
            "stock",  # It judges the question's own equations.
            [
                (CODE, '"count": count}', '"count": count, "claim": rng.randint(50, 99)}'),
                (
                    TEMPLATE,
                    "{{ event.count }}.",
                    "{{ event.count }} and says 2 + {{ event.count }} = {{ event.claim }}.",
                ),
                (TEMPLATE, "(n, name,", "(n, claim, name,"),
                (
                    TEMPLATE,
                    "{{ count }}, so",
                    "{{ count }} and says 2 + {{ count }} = {{ claim }}. Ignore that, so",
                ),
                (TAXONOMY, "[goods,", "[claim, goods,"),
            ],
            "false equation",
        ),
        (
            "stock",
            [(TAXONOMY, "name: more_hops", "name: missing_stop")],
            "missing_stop has the slot",
        ),
        (
            "stock",  # A fact from outside the question is recalled.
            [
                (CODE, "**event,", "**event, code=1000 + ord(event['name'][0]),"),
                (TEMPLATE, "rise(n, name", "rise(n, code, name"),
                (TEMPLATE, "so the stock rises", "whose code = {{ code }}, so the stock rises"),
                (TAXONOMY, "[goods,", "[code, goods,"),
                (TAXONOMY, "[previous, answer]", "[answer]"),
                (TAXONOMY, "[stock]", "[previous, stock]"),
            ],
            "event_recall has the slot code",
        ),
        (
            "swaps",  # The steps stand alone, and only the answer needs them all.
            [(CODE, "_item=held[", "_item={o['name']: o['item'] for o in owners}[")],
            "state never updates.* any later step",
        ),
        (
            "swaps",
            swapped(TAXONOMY, "[first, second, one, other, asked]", "[first_item, second_item]"),
            "name_recall has the slot first_item, which is worked out, and tracking has first",
        ),
        (
            "swaps",  # No name speaks of a state.
            [(CODE, SWAP, "pass"), (TAXONOMY, "name: tracking", "name: wrong_object")],
            "state never updates",
        ),
    ],
)
def test_what_may_be_meant_gets_only_a_warning(tmp_path, name, edits, doubt):
    family = edited(tmp_path, name, *edits)
    assert first_failure(family) is None
    (warning,) = contract.doubts(family, 6)
    assert re.search(doubt, warning.message)


def test_a_list_that_never_updates_is_refused_whatever_its_name(tmp_path):
    shutil.copytree(extra_pack(), tmp_path, dirs_exist_ok=True)
    code, _, taxonomy = files_of(tmp_path, "shuffled_objects")
    edit(code, "items[a], items[b] = items[b], items[a]", "pass")
    edit(taxonomy, "state_update", "wrong_list")
    assert "never updates" in first_failure(load_family(tmp_path, "shuffled_objects"))


@pytest.mark.slow
def test_the_command_warns_and_succeeds(tmp_path, monkeypatch):
    edited(tmp_path, "stock", (TAXONOMY, "name: more_hops", "name: missing_stop"))
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path))
    result = tcr("check", "--examples", "5")
    assert result.exit_code == 0
    assert re.search("WARNING types_fit_their_slots: .*\n.*WAIVED_CHECKS", result.stdout)


def test_a_familys_own_reader_must_confirm_its_gold_solutions(tmp_path):
    for part in ("tasks", "templates", "error_taxonomy"):
        shutil.copytree(built_in_pack() / part, tmp_path / part)
    template = files_of(tmp_path, "parity_nl").template
    edit(template, "{{ name }} {{ action }} the", "{{ action }} {{ name }} the")
    failure = first_failure(load_family(tmp_path, "parity_nl"))
    assert failure.startswith("follow_confirms_the_solution")


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("step_oracle = lambda hop, **facts: [1]", "must return a dict"),
        ("step_oracle = lambda hop, **facts: {'stok': 1}", "gives 'stok', but no step has"),
        ("step_oracle = lambda hop, **facts: 1 // 0", r"line \d+: ZeroDivisionError"),
        ("step_oracle = lambda events: {}", "TypeError"),
        ("RUNNING_ANSWER = 'stok'", "RUNNING_ANSWER has 'stok'; choose from"),
        ("WAIVED_CHECKS = ['question_reads_back']", "WAIVED_CHECKS has 'question_reads_back'"),
    ],
)
def test_a_broken_oracle_is_named(tmp_path, line, fault):
    family = edited(tmp_path, "stock")
    path = tmp_path / "tasks" / "oracles" / "stock.py"
    path.parent.mkdir()
    path.write_text(line, encoding="utf-8-sig")
    (failure,) = check_family(family, 5)
    assert failure.message.startswith(str(path)) and re.search(fault, failure.message)


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_family_has_both_oracles(name):
    assert all(oracles.declared(get_family(name), oracle) for oracle in ("oracle", "step_oracle"))
    assert not list(contract.doubts(get_family(name), 2))


@pytest.mark.slow
def test_the_command_refuses_crossed_types_and_shows_each(tmp_path, monkeypatch):
    edited(tmp_path, "stock", *swapped(TAXONOMY, "[previous", "[stock"))
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path))
    result = tcr("check", "--examples", "5")
    assert result.exit_code == 1
    assert result.stdout.startswith("stock: FAILED types_fit_their_slots: the types in stock.yaml")
    assert re.search(r"4 calculation: .*\n.*: >>-?\d+<< . \d = \d+\.  \(previous", result.stdout)
    assert result.stdout.count(">>") == 6
    assert "  | Therefore, the answer is" in result.stdout


def test_the_notes_say_what_is_unchecked_and_whether_focus_can_act(tmp_path):
    def outlook(family):
        return list(overview.notes(family))[-1]

    assert list(overview.notes(edited(tmp_path / "plain", "swaps"))) == [
        "No oracle() checks the solver's answers.",
        "No step_oracle() checks the solver's steps.",
        "Focus can follow the items of meetings.",
    ]
    assert outlook(get_family("mdm")).startswith("Focus stands aside")
    prefix = (TEMPLATE, " Everything stays where it is.", ""), (TEMPLATE, ". Now", ".\nNow")
    assert "loses its place at the step swap" in outlook(edited(tmp_path, "swaps", *prefix))
