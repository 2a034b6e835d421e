"""How many wrong families `tcr check` refuses. Needs the extra `mutants`, and Linux.

    python -m benchmarks.mutants SCORES.jsonl [--share 0.5] [--files code template]

It mutates the built-in and example families in the order of a hash, which also picks the share.
A run goes on from the lines that SCORES.jsonl has. docs/checks.md has the figures.
"""

import argparse
import difflib
import hashlib
import json
import multiprocessing
import random
import resource
import shutil
import tempfile
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import mutant_sources
from lm_eval_tcr import stats
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.loading import files_of, load_family, read_source
from lm_eval_tcr.testing.contract import failures_of, value_failures

ROOT = Path(__file__).parents[1]
PACKS = (".", "extra_families", "examples/swaps")
MUTATORS = {
    "code": mutant_sources.of_solver,
    "template": mutant_sources.of_template,
    "taxonomy": mutant_sources.of_taxonomy,
}
EXAMPLES = 5  # the fewest that `tcr check` takes; its default is 20
SECONDS, BYTES = 30, 2 << 30
# `tcr check` draws none of these seeds, so it isn't handed the problems that show a change.
DRAWS = [(hops, seed) for hops in (1, 2, 3, 5, 8, 12) for seed in range(1000, 1005)]
# A mutant that crashes is refused too, but counting it would flatter the checks.
BROKEN, UNCHANGED, SURVIVED = "crashes", "unchanged", "survived"
CONTROL = "NoChange"


class Mutant(NamedTuple):
    pack: Path
    family: str
    file: str
    operator: str
    source: str

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.family}/{self.source}".encode()).hexdigest()[:12]

    @property
    def change(self) -> list[str]:
        original = read_source(getattr(files_of(self.pack, self.family), self.file))
        lines = difflib.ndiff(original.splitlines(), self.source.splitlines())
        return [" ".join(line.split()) for line in lines if line[0] in "+-"]


def mutants_of(pack: Path, family: str, files: list[str]) -> list[Mutant]:
    found = {}
    for file in files:
        original = read_source(getattr(files_of(pack, family), file))
        for operator, source in MUTATORS[file](original, random.Random(family)):
            found[source] = Mutant(pack, family, file, operator, source)
    return list(found.values())


def gold(pack: Path, name: str) -> list[tuple[str, str]]:
    family = load_family(pack, name)
    problems = [family.draw(min(hops, family.max_hops), seed) for hops, seed in DRAWS]
    return [(problem.question, problem.solution) for problem in problems]


def _judge(mutant: Mutant, pack: Path, right: list[tuple[str, str]], pipe: Connection) -> None:
    """The last word that it sends is the outcome, should a limit end the process."""
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    try:
        written = gold(pack, mutant.family)
    except TcrError:
        return
    is_asked_alike = [question for question, _ in written] == [question for question, _ in right]
    is_taxonomy = mutant.file == "taxonomy"
    if not is_taxonomy and mutant.operator != CONTROL and (written == right or not is_asked_alike):
        return pipe.send(UNCHANGED)
    pipe.send(SURVIVED)
    # The slow checks take the taxonomy at its word, so they can't fault it.
    checks = value_failures if is_taxonomy else failures_of
    try:
        if failure := next(checks(load_family(pack, mutant.family), EXAMPLES), None):
            pipe.send(failure.property)
    except TcrError:
        pipe.send("files_work")


def outcome_of(mutant: Mutant, right: list[tuple[str, str]]) -> str:
    """In a process of its own, since a mutant may loop for ever."""
    with tempfile.TemporaryDirectory() as folder:
        pack, outcome = Path(folder), BROKEN
        for part in ("tasks", "templates", "error_taxonomy"):
            shutil.copytree(mutant.pack / part, pack / part)
        getattr(files_of(pack, mutant.family), mutant.file).write_text(mutant.source, "utf-8")
        reader, writer = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(
            target=_judge, args=(mutant, pack, right, writer)
        )
        process.start()
        process.join()
        while reader.poll():
            outcome = reader.recv()
    return outcome


def summarise(rows: list[dict[str, Any]]) -> None:
    for files in (("code",), ("template",), ("code", "template"), ("taxonomy",)):
        outcomes = Counter(row["outcome"] for row in rows if row["file"] in files)
        left_out = f"{outcomes.pop(BROKEN, 0)} crash, {outcomes.pop(UNCHANGED, 0)} change nothing"
        if total := outcomes.total():
            caught = total - outcomes[SURVIVED]
            share = stats.Estimate(caught / total, stats.wilson(caught / total, total))
            print(f"{' and '.join(files)}: {caught} of {total} refused, {share} %; {left_out}")
            print("   ", ", ".join(f"{name} {count}" for name, count in outcomes.most_common()))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("scores", type=Path)
    arguments.add_argument("--share", type=float, default=1, help="of the mutants, to run")
    arguments.add_argument("--files", nargs="+", choices=MUTATORS, default=list(MUTATORS))
    options = arguments.parse_args()
    paths = [path for pack in PACKS for path in (ROOT / pack).glob("tasks/*.py")]
    packs = {path.stem: path.parents[1] for path in sorted(paths)}
    mutants = [
        mutant for name, pack in packs.items() for mutant in mutants_of(pack, name, options.files)
    ]
    mutants.sort(key=lambda mutant: mutant.id)
    print(f"Mutants of {len(packs)} families:", dict(Counter(mutant.file for mutant in mutants)))
    options.scores.touch()
    rows = [json.loads(line) for line in options.scores.read_text("utf-8").splitlines()]
    done = {row["id"] for row in rows if row["file"] in options.files}
    if not done <= {mutant.id for mutant in mutants}:
        raise SystemExit(f"{options.scores} has mutants of other files; give a new path")
    right: dict[tuple[str, bool], list[tuple[str, str]]] = {}
    for mutant in mutants:
        if mutant.id in done or int(mutant.id, 16) >= options.share * 16 ** len(mutant.id):
            continue
        if (key := (mutant.family, mutant.file == "taxonomy")) not in right:
            right[key] = gold(mutant.pack, mutant.family)
            # If the family failed as it is, each of its mutants would count as refused.
            source = read_source(getattr(files_of(mutant.pack, mutant.family), mutant.file))
            control = mutant._replace(operator=CONTROL, source=source)
            if (outcome := outcome_of(control, right[key])) != SURVIVED:
                raise SystemExit(f"{mutant.family} itself is refused: {outcome}")
        row: dict[str, Any] = {
            name: getattr(mutant, name) for name in ("id", "family", "file", "operator")
        }
        row["outcome"] = outcome_of(mutant, right[key])
        if row["outcome"] == SURVIVED and mutant.file != "taxonomy":
            row["change"] = mutant.change
        rows.append(row)
        with options.scores.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
    summarise(rows)


if __name__ == "__main__":
    main()
