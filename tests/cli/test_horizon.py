import csv
import json
import math
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lm_eval_tcr import TcrError, read_horizons
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.reporting.run_view import run_sections
from lm_eval_tcr.runs.horizons import horizons_of
from lm_eval_tcr.runs.lengths import fate_of
from lm_eval_tcr.runs.reading import read_runs, search_verdict
from lm_eval_tcr.runs.rows import add_rows
from lm_eval_tcr.runs.run import Run
from lm_eval_tcr.storage.searches import SearchResponse
from tests.reporting.written_runs import number_of, undrawn, write_run

NULL = {"hops": None, "ci": [None, None]}


def run(*arguments):
    app = build_app(("horizon",))
    return CliRunner().invoke(app, ["horizon", *map(str, arguments)], catch_exceptions=False)


def entry(*arguments):
    (found,) = json.loads(run(*arguments, "--json").stdout)["horizons"]
    return found


def wrong_at(doc, hop):
    """A MOAS solution with a 9 before that hop's result, or past the last hop before its answer."""
    lines = doc["solution"].split("\n")
    index = next((i for i, line in enumerate(lines) if line.startswith(f"{hop}. ")), -1)
    start, _, end = lines[index].rpartition(" ")
    lines[index] = f"{start} 9{end.lstrip('-')}"
    return "\n".join(lines)


def cut_after(text, hop):
    return text[: text.index(f"\n{hop + 1}. ")]


def at_rate(rate, count=40):
    """Answers so that the first errors fall as they are expected to."""

    def answer(doc):
        chance = (number_of(doc) % count + 0.5) / count
        hop = math.ceil(math.log(chance, 1 - rate(doc["hops"])))
        return wrong_at(doc, hop) if hop <= doc["hops"] else doc["solution"]

    return answer


def rows(path, answer, lengths=(3, 6, 12), count=40, repeats=1):
    docs = [p.row() for hops in lengths for p in get_family("moas").problems(hops, count)]
    lines = [{"task": "moas", "question": d["question"], "response": answer(d)} for d in docs]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines * repeats), "utf-8")
    return path


STEADY, H50 = at_rate(lambda hops: 0.1), math.log(0.5, 0.9)


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    return rows(tmp_path_factory.mktemp("rows") / "steady.jsonl", STEADY)


def test_rows_and_a_run_give_the_horizon(steady, tmp_path):
    found = entry(steady)
    assert (found["run"], found["family"], found["n"]) == ("steady.jsonl", "moas", 120)
    assert found["h50"]["hops"] == pytest.approx(H50, rel=0.05)
    assert found["h80"]["hops"] is None and found["text"]["h80"].startswith("below 3")
    assert [point["chain_correct"] for point in found["points"]] == [0.725, 0.525, 0.275]
    assert found["points"][2]["by_hop"][6]["still_right"] == pytest.approx(0.525)
    assert found["points"][2]["by_hop"][1]["by_type"] == {"operand_recall": 0.1}
    assert found["length_effect"]["factor"] == pytest.approx(1, abs=0.05)
    logged = write_run(tmp_path / "run", STEADY, ["moas_3", "moas_6", "moas_12"], count=40)
    assert entry(logged)["h50"] == found["h50"] == read_horizons(steady)[0].to_json()["h50"]

    (unplaced,) = read_runs([logged])
    (section,) = (s for s in run_sections([unplaced], None, False) if s.title == "Horizons")
    assert found["text"]["h50"] in section.blocks[1].rows[0]

    # Scores that tell no hop, and those of a task that is not ours, give the same.
    for sample in (sample for task in unplaced.tasks.values() for sample in task.samples):
        sample.error = sample.verdict = None
    foreign = Run("foreign", {f"other_{name}": task for name, task in unplaced.tasks.items()})
    for horizon in horizons_of([unplaced, foreign]):
        assert horizon.h50.value == found["h50"]["hops"]
        assert horizon.lengths[0].by_hop() == []


def test_long_problems_do_not_stand_in_for_short_ones(tmp_path):
    harder = at_rate(lambda hops: hops / 60)
    found = entry(rows(tmp_path / "all.jsonl", harder))
    assert found["h50"]["hops"] == pytest.approx(6.3, rel=0.05)
    assert found["length_effect"]["ci"][0] > 1 and "harder" in found["notes"][-1]
    alone = entry(rows(tmp_path / "long.jsonl", harder, [12]))
    assert alone["h50"] == NULL and "One hop count" in alone["notes"][0]
    assert "failed by hop 3. That is not H50." in alone["notes"][1]


def test_errors_in_the_conclusion_count(tmp_path):
    def answer(doc):
        return doc["solution"] if STEADY(doc) == doc["solution"] else wrong_at(doc, 99)

    path = rows(tmp_path / "rows.jsonl", answer)
    found = entry(path)
    assert found["h50"]["hops"] == pytest.approx(H50, rel=0.05)
    assert [row["hop"] for row in found["points"][0]["by_hop"] if row["error_rate"]] == [4]
    assert entry(path, "--metric", "exact_match")["h50"] == found["h50"]


def test_repeats_do_not_narrow_the_interval(steady, tmp_path):
    found = entry(rows(tmp_path / "rows.jsonl", STEADY, repeats=2))
    assert (found["n"], found["responses"], found["h50"]) == (120, 240, entry(steady)["h50"])
    assert "120 problems have several responses" in run(tmp_path / "rows.jsonl").stderr


def test_censored_responses_are_counted_and_bounded(tmp_path):
    def answer(doc):
        return [STEADY(doc), cut_after(STEADY(doc), 2), ""][number_of(doc) // 40]

    found = entry(rows(tmp_path / "rows.jsonl", answer, count=100))
    assert found["points"][0]["censored"] == {"cut_off": 32, "unreadable": 0, "empty": 20}
    assert found["h50"]["hops"] == pytest.approx(H50, rel=0.05)
    assert "156 of 300 responses are censored" in found["notes"][0]
    assert "below 3 if they were all wrong, and above 12 if" in found["notes"][0]


@pytest.mark.parametrize(
    ("answer", "count", "text", "note"),
    [
        (lambda doc: doc["solution"], 10, "above 12", "No error was seen"),
        (lambda doc: wrong_at(doc, 1), 10, "below 3", "No response was right"),
        (lambda doc: "I like turtles.", 10, "unknown", "too few"),
        (STEADY, 3, "unknown", "too few"),
    ],
)
def test_what_cannot_be_said(tmp_path, answer, count, text, note):
    path = rows(tmp_path / "rows.jsonl", answer, count=count)
    found = entry(path)
    assert (found["h50"], found["text"]["h50"]) == (NULL, text)
    assert note in run(path).stdout


def test_a_model_that_stops_by_itself_is_wrong_and_not_censored():
    problem = get_family("moas").draw(4, 0)
    stored = problem.row() | {"response": cut_after(problem.solution, 2)}
    for reached, fate in {False: "stopped_early", True: "cut_off", None: "cut_off"}.items():
        run = Run("run")
        response = SearchResponse(**stored, reached_limit=reached)
        add_rows(run, [search_verdict(Path(), response, "any")], "any")
        assert fate_of(run.tasks["moas_4"].samples[0], 4, "chain_correct") == (fate, 3)


def test_a_slip_under_an_unreadable_question_is_censored_like_the_rest(steady, tmp_path):
    row = {"task": "moas_3", "question": "?", "response": "2 + 2 = 5. So it is 5.", "target": "4"}
    path = tmp_path / "rows.jsonl"
    path.write_text(steady.read_text("utf-8") + json.dumps(row), "utf-8")
    assert entry(path)["points"][0]["censored"]["unreadable"] == 1


def test_two_runs_their_ratio_and_the_files(steady, tmp_path):
    better = rows(tmp_path / "better.jsonl", at_rate(lambda hops: 0.07))
    with undrawn():
        (pair,) = json.loads(run(steady, better, "--json", "--out", tmp_path).stdout)["ratios"]
    assert pair["h50"]["ratio"] == pytest.approx(math.log(0.9, 0.93), rel=0.06)
    assert (tmp_path / "horizons.pdf").exists()
    first, _ = csv.DictReader((tmp_path / "horizons.csv").read_text("utf-8").splitlines())
    assert (float(first["H50"]), first["H80"]) == (entry(steady)["h50"]["hops"], "")


def test_a_horizon_outside_the_range_still_bounds_a_ratio(tmp_path):
    hopeless = rows(tmp_path / "hopeless.jsonl", lambda doc: wrong_at(doc, 1), count=10)
    perfect = rows(tmp_path / "perfect.jsonl", lambda doc: doc["solution"], count=10)
    up, same, down = json.loads(run(hopeless, perfect, hopeless, "--json").stdout)["ratios"]
    assert up["h50"] == {"ratio": None, "ci": [12 / 3, None]}
    assert (same["h50"]["ci"], down["h50"]["ci"]) == ([None, None], [None, 3 / 12])
    assert "over 4.00" in run(hopeless, perfect).stdout


def test_a_bad_row_is_named_after_the_rest_is_shown(steady, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(steady.read_text("utf-8") + '{"task": "moas"}\n', "utf-8")
    result = CliRunner().invoke(build_app(("horizon",)), ["horizon", str(path)])
    assert "H50" in result.stdout and "line 121" in result.stderr
    assert isinstance(result.exception, TcrError)
    with pytest.raises(TcrError, match="line 121"):
        read_horizons(path)
    with pytest.raises(TcrError, match="1 for right"):
        read_horizons(steady, metric="off_template")
