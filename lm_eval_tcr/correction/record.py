"""`config.tcr`: how a rule is written into the results, and how that is passed back as settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from lm_eval_tcr.correction.plugins import part_name, user_parts
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.correction.selectors import trained_selector
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import heads_text
from lm_eval_tcr.storage.lm_eval_logs import TCR_OUTCOMES

# These come from the bundle, so passing them back can only check that it is still the same.
_BUNDLE_WEIGHTS = ("selector_weights", "scales", "scaled_families", "focus")


def record_of(rule: Rule, seed: int) -> dict[str, Any]:
    """Every setting that bears on the text. Journals are keyed by it, order included."""
    bundle, trained = rule.bundle, trained_selector(rule)
    record = {
        "mode": rule.mode,
        "bundle": bundle and bundle.name,
        "heads": heads_text(rule.heads) or None,
        "selector": rule.selector,
        "selector_weights": bundle.sha256[trained] if bundle and trained else None,
        "transfer": rule.transfer,
        "tau": rule.tau if rule.triggers else None,
        "entropy": rule.entropy,
        "votes": rule.votes,
        "combine": rule.combine,
        "detector": rule.detector,
        "corrector": None,
        "seed": seed,
        "scope": rule.scope,
        "guided": rule.guided,
        "dola_layers": list(rule.dola_layers) or None,
    }
    return record | rule.recorded() | {role: part_name(p) for role, p in user_parts(rule).items()}


@dataclass(frozen=True, kw_only=True)
class Generation(Sampling):
    """The generation settings of a request, as they were resolved."""

    max_new_tokens: int
    dola_layers: tuple[int, ...]


_GENERATIONS = TypeAdapter(list[Generation])


def generation_record(generations: Iterable[Generation]) -> list[dict[str, Any]]:
    return sorted(_GENERATIONS.dump_python(list(generations), mode="json"), key=repr)


@dataclass(frozen=True)
class EarlierRun:
    """What a `config.tcr` that is passed back holds besides settings. Otherwise it is empty."""

    run: str | None
    bundle_weights: dict[str, str | None]
    # As the run was given them, and as it resolved them for each of its tasks.
    gen_kwargs: dict[str, Any]
    generations: list[Generation]

    @classmethod
    def split(cls, arguments: Mapping[str, Any]) -> tuple["EarlierRun", dict[str, Any]]:
        """The earlier run, and the arguments that are left."""
        # Outside a record, `tokens=100` is a mistake, which must be left to be refused.
        is_record = not {"version", "run", "generation"}.isdisjoint(arguments)
        outcomes = TCR_OUTCOMES if is_record else ()
        left = {name: value for name, value in arguments.items() if name not in outcomes}
        bundle_weights = {name: left.pop(name) for name in _BUNDLE_WEIGHTS if name in left}
        try:
            generations = _GENERATIONS.validate_python(left.pop("generation", None) or [])
            gen_kwargs = dict(left.pop("gen_kwargs", _common_settings(generations)))
        except (TypeError, ValueError):
            raise TcrError(
                "`generation` and `gen_kwargs` are model arguments only as a run recorded them. "
                "Leave them out, and use --gen_kwargs."
            ) from None
        return cls(arguments.get("run"), bundle_weights, gen_kwargs, generations), left

    def check_bundle(self, record: Mapping[str, Any]) -> None:
        for name, value in self.bundle_weights.items():
            if record.get(name) != value:
                raise TcrError(
                    f"You gave {name}={value!r}, as a run records it, but these settings and their "
                    f"bundle lead to {record.get(name)!r}. To repeat that run, use its settings "
                    f"and its bundle. For another run, leave `{name}` out."
                )

    def differs(self, run: str, generations: set[Generation]) -> bool:
        """Whether a run with this hash and these generation settings is another than this one."""
        if self.generations and not generations.issubset(self.generations):
            return True
        return self.run not in (None, run)


def _common_settings(generations: list[Generation]) -> dict[str, Any]:
    """Stands in for `gen_kwargs`, which the first release didn't record."""
    entries = generation_record(generations)
    names = ["max_new_tokens", "eos_token_ids", "do_sample", "repetition_penalty"]
    if all(generation.do_sample for generation in generations):
        names += ["temperature", "top_k", "top_p", "min_p"]
    if all(generation.dola_layers for generation in generations):
        names.append("dola_layers")
    return {
        "eos_token_id" if name == "eos_token_ids" else name: entries[0][name]
        for name in names
        if entries and all(entry[name] == entries[0][name] for entry in entries)
    }
