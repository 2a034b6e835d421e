"""What users stored with a release opens whole, and its unfinished work resumes."""

import json
from pathlib import Path

import pytest
import safetensors.torch
from transformers import AutoTokenizer

from tests.released import jobs
from tests.released.public import RELEASES, metered, no_housekeeping, working_directory

EXPECTED = {release: jobs.read(release / "expected.json") for release in RELEASES}
PLANTED = "planted"
# The settings that a folder was claimed with, which a migration may rewrite; and summaries.
MAY_BE_REWRITTEN = {f"{name}.json" for name in ("fit", "baseline", "inspect", "reproduce")}
MAY_BE_REWRITTEN |= {"layout.json", "report.json"}


def cases(part, wanted=""):
    pairs = [(r, name) for r in RELEASES for name in EXPECTED[r][part] if name.startswith(wanted)]
    ids = [f"{release.name}-{name}" for release, name in pairs]
    return pytest.mark.parametrize(("release", "name"), pairs, ids=ids)


@pytest.fixture(autouse=True)
def _no_housekeeping():
    with no_housekeeping():
        yield


def differences(expected, found, path=""):
    """More keys are no difference, and nor is another processor's rounding."""
    if isinstance(expected, dict) and isinstance(found, dict):
        pairs = [(key, value, found.get(key, "(missing)")) for key, value in expected.items()]
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        pairs = list(zip(range(len(found)), expected, found, strict=True))
    else:
        close = pytest.approx(expected, 1e-3, 1e-3) if isinstance(expected, float) else expected
        return [] if found == close else [f"{path}: {expected!r:.200} became {found!r:.200}"]
    return [line for key, *both in pairs for line in differences(*both, f"{path}/{key}")]


def stored_work():
    """When each unit of work was written. A checkpoint in mid-training must move on."""
    paths = [*Path().glob("*/work/**/*.json"), *Path().glob("*/runs/**/*.json*")]
    return {path: path.stat().st_mtime_ns for path in paths if path.name not in MAY_BE_REWRITTEN}


def assert_work_is_reused(release, record):
    job, before = record["job"], stored_work()
    whole, needed = EXPECTED[release]["whole"][job], record["cost"]
    with metered() as cost:
        outcome = jobs.WORK[job]()
    assert differences(whole["outcome"], outcome) == []
    assert before.items() <= stored_work().items()
    assert cost["steps"] == needed["steps"]
    if needed["tokens"] < 0.8 * whole["cost"]["tokens"]:
        assert 0 < cost["tokens"] < (needed["tokens"] + whole["cost"]["tokens"]) / 2
    for path in (release / "finished" / job).glob("*.safetensors"):
        trained = safetensors.torch.load_file(Path(job, path.name))
        for key, weight in safetensors.torch.load_file(path).items():
            assert (trained[key] - weight).norm() <= 0.01 * weight.norm() + 1e-6, (path.name, key)


@cases("readings")
def test_stored_files_give_what_they_gave(release, name):
    with working_directory(release):
        assert differences(EXPECTED[release]["readings"][name], jobs.READINGS[name]()) == []


@pytest.mark.slow
@cases("repeated")
def test_finished_work_is_not_done_again(release, name):
    with working_directory(release):
        assert_work_is_reused(release, EXPECTED[release]["repeated"][name])


@pytest.mark.slow
@cases("resumed")
def test_unfinished_work_resumes_and_ends_as_if_it_had_never_stopped(release, name):
    with working_directory(release, name):
        assert_work_is_reused(release, EXPECTED[release]["resumed"][name])


def plant_responses(pattern):
    """Puts a text that the model never writes into each line, and returns their number."""
    tokens = AutoTokenizer.from_pretrained("model").encode(PLANTED, add_special_tokens=False)
    count = 0
    for path in Path().glob(pattern):
        entries = jobs.rows(path)
        for entry in entries:
            entry["response"] |= {"text": PLANTED, "tokens": tokens, "triggers": []}
        path.write_text("".join(json.dumps(entry) + "\n" for entry in entries), "ascii")
        count += len(entries)
    return count


@cases("resumed", "journal")
def test_every_response_in_a_journal_is_taken_from_it(release, name):
    with working_directory(release, name):
        count = plant_responses("**/journal/*/*.jsonl")
        responses = jobs.WORK[name]()["responses"]
    planted = {task: json.dumps(value).count(PLANTED) for task, value in responses.items()}
    assert sum(planted.values()) == count
    assert all(planted.values())


@cases("resumed", "reproduction")
def test_a_reproduction_reports_its_finished_cells_and_takes_up_its_journal(release, name):
    with working_directory(release, name):
        report = jobs.reproduce("--report")
        assert differences(EXPECTED[release]["unfinished report"], report) == []
        # The other methods' journals are tied to their bundle's absolute path, which a copy lacks.
        count = plant_responses("reproduction/work/cells/base/**/*.jsonl")
        more = jobs.reproduce(f"{jobs.REPRODUCE} --methods base --problems {count + 1}")
        assert [text == PLANTED for text in more["texts"]["base"]] == [True] * count + [False]
        assert count > 0


def test_a_changed_or_lost_figure_is_a_difference():
    expected = {"share": 0.5, "tokens": [1, 2]}
    assert differences(expected, {"share": 0.50001, "tokens": [1, 2], "new": 0}) == []
    assert len(differences(expected, {"share": 0.51, "tokens": [1, 3]})) == 2
    assert len(differences(expected, {"tokens": [1]})) == 2
