"""Freezes a release into a new folder here, by running it. From the repository's root:

    PYTHONPATH=CHECKOUT:$PWD python -P -m tests.released.freeze CHECKOUT NAME

A folder is never rewritten: if a test of it fails, the package needs a fix or a migration.

    surface.json    the public names, signatures, commands, tasks, problems and prompts
    finished/       a user's working directory, with a tiny model
    unfinished/     folders as they were in mid-run, which is what a kill would have left
    expected.json   what the release made of these files, and how much work that took

The files are as the release wrote them, except that lm-eval's survey of the machine is not taken,
absolute paths (a bundle's LoRA backbone) are made relative, pages and figures are left out, and
the use_cache database is kept as SQL. The bundles `ranked` and `random` are written by hand, as a
user's are, since no command writes such bundles.
"""

import itertools
import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import lm_eval_tcr
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.testing import corruptions
from tests import tiny
from tests.pipelines.conftest import model as coin_model
from tests.released import jobs, surface
from tests.released.public import metered, no_housekeeping, tcr, working_directory

VIEWS = shutil.ignore_patterns("*.html", "*.png", "*.pdf", "*.csv", "*.tex", "tables")


def exists(pattern):
    return lambda: any(Path().glob(pattern))


def has_lines(pattern, count):
    return lambda: sum(len(jobs.rows(path)) for path in Path().glob(pattern)) >= count


# For each: the job, the folder to keep, and when.
MOMENTS = {
    "fit-scanning": ("fit", "fit", exists("fit/work/scans/*/1-0.json")),
    "fit-selector": ("fit", "fit", exists("fit/work/selectors/lora*-checkpoint.*")),
    "fit-scales": ("fit", "fit", exists("fit/work/scales/*-checkpoint.*")),
    "lofit": ("lofit", "lofit", exists("lofit/work/offsets.*")),
    "exp1": ("exp1", "exp1", exists("exp1/work/adapter.*")),
    "reproduction": (
        "reproduction",
        "reproduction",
        has_lines("reproduction/work/cells/**/journal/*/*.jsonl", 6),
    ),
    "journal-base": ("journal-base", "cache", has_lines("cache/**/*.jsonl", 6)),
    "journal-fitted": ("journal-fitted", "journal", has_lines("journal/*/*.jsonl", 6)),
    "journal-random": ("journal-random", "journal", has_lines("journal/*/*.jsonl", 7)),
}


def write_model_and_bundles():
    tokenizer = tiny.tiny_tokenizer()
    for part in (coin_model.__wrapped__(tokenizer), tokenizer):
        part.save_pretrained("model")
    backbone = tiny.tiny_model("llama", 1, seed=1, hidden_size=8, intermediate_size=8)
    for part in (backbone, tiny.tiny_tokenizer("spaces")):
        part.save_pretrained("backbone")
    for selector in ("ranked", "random"):
        bundle = {"format": 1, "model": {"name": "model", "layers": 2, "heads": 4}}
        bundle |= {"heads": "1:2+0:3+0:1+1:0", "selector": selector, "tau": 0.4}
        Path(selector).mkdir()
        write_json(Path(selector, "bundle.json"), bundle)


def write_logs():
    """The tiny model gets no chain right, so a scripted one writes two of the runs."""
    from lm_eval.api.registry import register_model

    from tests.harness.evaluation import Scripted

    @register_model("scripted")
    class Erring(Scripted):
        def __init__(self, right, **_):
            def answer(doc):
                number = int(doc["id"].rpartition("/")[2])
                problem = get_family(doc["task"].rpartition("_")[0]).read(doc["question"])
                in_answer = number < 2
                wrong = [c for c in corruptions(problem) if (c.slot == "answer") == in_answer]
                return doc["solution"] if str(number) in right.split("+") else wrong[0].response

            super().__init__(answer)

    common = "--log_samples --num_fewshot 0 --limit 4 --output_path logs"
    for name, right in (("careless", "none+3"), ("careful", "0+1+2")):
        model = f"--model scripted --model_args right={right},model={name}"
        tcr(f"eval {model} --tasks {jobs.TASK},moas_3 {common}/{name}")
    for name in ("base", "tcr"):
        model = "--model tcr-hf --device cpu --model_args pretrained=model,"
        model += f"journal=false,mode={name},bundle=ranked,trace=logs/{name}/trace.jsonl"
        tcr(f"eval {model} --tasks {jobs.TASK} --gen_kwargs max_gen_toks=6 {common}/{name}")


def run_and_keep_moments(job, release):
    def keep_what_is_due():
        for name, (own_job, folder, is_due) in MOMENTS.items():
            if own_job == job and not (release / "unfinished" / name).exists() and is_due():
                keep(folder, release / "unfinished" / name)

    # Training saves itself by the clock, which here lets it save after each step.
    clock = mock.patch("time.monotonic", itertools.count(step=3600).__next__)
    with clock, metered(keep_what_is_due) as cost:
        return {"outcome": jobs.WORK[job](), "cost": cost}


def keep(folder, destination):
    shutil.copytree(folder, destination / folder, ignore=VIEWS)
    for path in (destination / folder).rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(f"{Path.cwd()}{os.sep}".encode(), b""))


def write_json(path, data):
    path.write_text(json.dumps(data, indent=1) + "\n", "utf-8")


def write_files(release):
    write_model_and_bundles()
    write_logs()
    work = {}
    for job in jobs.WORK:
        work[job] = run_and_keep_moments(job, release)
        shutil.rmtree("journal", ignore_errors=True)
    given = ("model", "backbone", "ranked", "random")
    for folder in (*given, "logs", "fit", *jobs.BASELINES, "inspection"):
        keep(folder, release / "finished")
    with closing(sqlite3.connect("responses_rank0.db")) as database:
        dump = "\n".join(database.iterdump()) + "\n"
    (release / "finished" / "responses_rank0.sql").write_text(dump, "utf-8")
    return work


def cost_of(job, release, moment=None):
    with working_directory(release, moment), metered() as cost:
        jobs.WORK[job]()
    return {"job": job, "cost": cost}


def freeze(release):
    release.mkdir()
    write_json(release / "surface.json", surface.describe())
    with working_directory(None):
        expected = {"whole": write_files(release), "readings": {}}
    for name, reading in jobs.READINGS.items():
        with working_directory(release):
            expected["readings"][name] = reading()
    with working_directory(release, "reproduction"):
        expected["unfinished report"] = jobs.reproduce("--report")
    expected["resumed"] = {
        name: cost_of(value[0], release, name) for name, value in MOMENTS.items()
    }
    repeatable = ("fit", *jobs.BASELINES, "inspection", "use_cache")
    expected["repeated"] = {job: cost_of(job, release) for job in repeatable}
    lines = [
        f"{json.dumps(part)}: {{\n"
        + ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        + "\n}"
        for part, entries in expected.items()
    ]
    (release / "expected.json").write_text("{" + ",\n".join(lines) + "}\n", "utf-8")


if __name__ == "__main__":
    checkout, name = sys.argv[1:]
    assert Path(lm_eval_tcr.__file__).parents[1] == Path(checkout).resolve(), lm_eval_tcr.__file__
    with no_housekeeping():
        freeze(Path(__file__).resolve().with_name(name))
