"""Measures a model's horizons, in rounds that each ask a few problems of one length."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.asking import Asker, Batch, load_back_end
from lm_eval_tcr.harness.command import OUR_MODELS
from lm_eval_tcr.harness.task_settings import read_generation
from lm_eval_tcr.pipelines.hop_search import FEWEST_DISTINCT, first_hops
from lm_eval_tcr.pipelines.horizon.search import Search, round_size
from lm_eval_tcr.pipelines.horizon.settings import HorizonSettings
from lm_eval_tcr.problems import Family
from lm_eval_tcr.reporting.horizon_view import write_horizons
from lm_eval_tcr.runs.horizons import Horizon, horizon_of, read_horizons
from lm_eval_tcr.runs.reading import search_verdict
from lm_eval_tcr.runs.rows import add_rows
from lm_eval_tcr.runs.run import Run, task_order
from lm_eval_tcr.storage import searches
from lm_eval_tcr.storage.paths import check_writable
from lm_eval_tcr.storage.searches import Round, SearchResponse, response_unit, rounds_unit
from lm_eval_tcr.storage.text_files import write_whole
from lm_eval_tcr.storage.work_folders import WorkFolder, WorkRecord

# Too long a problem for the context lowers the longest length to this share of it.
_RETREAT = 0.9


def measure_horizons(model: Any, tasks: Any, out: str | Path, **options: Any) -> list[Horizon]:
    """`model` is a back end of lm-eval, or its name. `options` are `tcr horizon`'s."""
    settings = HorizonSettings(tasks=tasks, **options)
    families, work = settings.families(), WorkFolder(out, searches.COMMAND)
    task_options = {
        "generation_kwargs": read_generation(settings.gen_kwargs),
        "num_fewshot": settings.demonstrations,
    }
    work.check_out()
    check_writable(work.out, "--out", folder=True)
    _say(
        f"This spends at most {settings.budget * len(families):,} tokens of prompts and responses, "
        f"{settings.budget:,} in each family. It stops sooner once H50 is known to within "
        f"{settings.precision:.0%}."
    )
    lm = model
    if isinstance(model, str):
        journal = {"journal": str(work.path / "journal")} if model in OUR_MODELS else {}
        lm = load_back_end(model, journal | settings.model_args)
    metadata = {"split": settings.split, "data_seed": settings.data_seed}
    asker = Asker(lm, settings.chat, settings.system, task_options, metadata)
    about = {"model": type(lm).__name__, "weights and rule": asker.identity(), "chat": asker.chat}
    _start_or_resume(work, settings.recorded() | about)
    for family, hops in families:
        _say(f"{family.name}: {_FamilySearch(family, hops, settings, asker, work).run()}")

    rows = [json.dumps(stored.to_json()) + "\n" for _, stored in searches.stored_responses(work)]
    write_whole(work.out / "responses.jsonl", "".join(rows).encode())
    horizons = read_horizons(work.out, metric=settings.metric, reader=settings.reader)
    write_horizons(horizons, work.out)
    return horizons


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _start_or_resume(work: WorkFolder, settings: dict[str, Any]) -> None:
    """Settings that have got no response yet may be corrected."""
    if not work.is_started or not any(searches.stored_responses(work)):
        for plan in work.path.glob(rounds_unit("*.json")):
            plan.unlink()
        work.write(work.command, WorkRecord(settings=settings))
        return
    stored, given = work.record().settings, json.loads(json.dumps(settings))
    if names := [name for name in stored | given if stored.get(name) != given.get(name)]:
        raise TcrError(
            f"{work.path} holds work done with other settings ({', '.join(names)}).\n"
            "Repeat the first command, or give another --out."
        )
    _say(f"Resuming the work in {work.path}.")


class _FamilySearch:
    def __init__(
        self,
        family: Family,
        hops: range | None,
        settings: HorizonSettings,
        asker: Asker,
        work: WorkFolder,
    ) -> None:
        self._family, self._settings, self._asker, self._work = family, settings, asker, work
        self._hops = hops or range(self._fewest_hops(), family.max_hops + 1)
        self._unit, self._run = rounds_unit(family.name), Run(work.out.name)
        self._rounds = work.read(self._unit, list[Round]) if work.has(self._unit) else []

    def run(self) -> str:
        """Returns why it ended."""
        version = self._family.version
        for planned in self._rounds:
            if planned.version != version:
                raise TcrError(f"{self._family.name} has changed since. Give another --out.")
            self._complete(planned)
        while hops := self._next_hops():
            first = sum(planned.count for planned in self._rounds if planned.hops == hops)
            count = round_size(sum(planned.count for planned in self._rounds))
            if not self._family.has_problems(hops, first + count, self._settings.split):
                return f"Stopped, since {self._task(hops)} has too few distinct problems."
            batch = self._asker.batch(self._task(hops), range(first, first + count))
            if not batch.fits:
                self._keep_below(hops)
                continue
            count = min(count, (self._settings.budget - self._spent) // batch.tokens)
            if count < 1:
                if not self._rounds:
                    raise TcrError(f"One problem may take {batch.tokens} tokens. Raise --budget.")
                return "The budget is spent. Run it again with a larger --budget to go on."
            tokens = count * batch.tokens
            planned = Round(version=version, hops=hops, first=first, count=count, tokens=tokens)
            self._rounds.append(planned)
            self._work.write(self._unit, self._rounds)
            self._complete(planned, batch)
            horizon = self._horizon()
            _say(
                f"{self._task(hops)}: {count} more problems. H50 is {horizon.text(horizon.h50)}, "
                f"for at most {self._spent:,} tokens."
            )
        return f"Finished. The search could use lengths from {self._hops[0]} to {self._hops[-1]}."

    @property
    def _spent(self) -> int:
        """Each request counts with its whole limit, since a server may hide a model's thinking."""
        return sum(planned.tokens for planned in self._rounds)

    def _task(self, hops: int) -> str:
        return f"{self._family.name}_{hops}"

    def _fewest_hops(self) -> int:
        family, split = self._family, self._settings.split
        lengths = range(1, family.max_hops)
        usable = (n for n in lengths if family.has_problems(n, 4 * FEWEST_DISTINCT, split))
        return next(usable, family.max_hops)

    def _keep_below(self, hops: int) -> None:
        self._hops = range(self._hops.start, int(_RETREAT * hops) + 1)
        misfit = f"{self._task(hops)} doesn't fit the model's max_length"
        if not self._hops:
            raise TcrError(f"{misfit}. Give the real one in --model-args, or a lower token limit.")
        _say(f"{misfit}, so the search keeps to {self._hops[-1]} hops.")

    def _horizon(self) -> Horizon:
        tasks = {task_order(task)[1]: task_run for task, task_run in self._run.tasks.items()}
        return horizon_of(self._run.name, self._family.name, tasks, self._settings.metric)

    def _next_hops(self) -> int | None:
        start = first_hops(self._family, self._settings.demonstrations)
        search = partial(Search, start, self._hops[0], self._hops[-1], self._settings.precision)
        if not self._run.tasks:
            return search().next_hops([])
        horizon = self._horizon()
        # A length at which nothing can be followed to the end steers it like one that is too hard.
        shares = [n.share or n.table.share_if_censored(n.hops, False) for n in horizon.lengths]
        return search(horizon.guessing).next_hops(shares)

    def _complete(self, planned: Round, batch: Batch | None = None) -> None:
        """Asks what the folder lacks of a round, unless it is now out of range, and judges it."""
        task, work, reader = self._task(planned.hops), self._work, self._settings.reader
        indices = range(planned.first, planned.first + planned.count)
        missing = [index for index in indices if not work.has(response_unit(task, index))]
        if missing and planned.hops in self._hops:
            batch = batch or self._asker.batch(task, indices)
            self._asker.ask(batch, missing, partial(self._keep, batch))
        for unit in filter(work.has, (response_unit(task, index) for index in indices)):
            stored = work.read(unit, SearchResponse)
            add_rows(self._run, [search_verdict(work.file(unit), stored, reader)], reader)

    def _keep(self, batch: Batch, index: int, response: str) -> None:
        doc = batch.requests[index].doc
        stored = SearchResponse(
            **{name: doc[name] for name in ("task", "id", "question")},
            response=str(response),
            reached_limit=getattr(response, "reached_limit", None),
        )
        self._work.write(response_unit(doc["task"], index), stored)
