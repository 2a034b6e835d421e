"""`config.tcr`: how a rule is written into the results, and how that is passed back as settings."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from lm_eval_tcr.correction.plugins import part_name, user_parts
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.correction.selectors import trained_selector
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import heads_text

logger = logging.getLogger(__name__)

# These come from the bundle, so passing them back can only check that it is still the same.
_OF_THE_BUNDLE = ("selector_weights", "scales", "scaled_families")
_OUTCOMES = ("version", "run", "responses", "tokens", "triggers", "changed")
_Value = TypeVar("_Value")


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
        "tau": rule.tau,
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


def generation_record(policy: Policy, max_new_tokens: int) -> dict[str, Any]:
    sampling = {item.name: getattr(policy.sampling, item.name) for item in fields(Sampling)}
    return sampling | {"max_new_tokens": max_new_tokens, "dola_layers": list(policy.dola_layers)}


@dataclass(frozen=True)
class EarlierRun:
    """What a `config.tcr` that is passed back holds besides settings. Otherwise it is empty."""

    run: str | None = None
    of_the_bundle: Mapping[str, Any] = field(default_factory=dict)
    budgets: frozenset[int] = frozenset()
    samplings: frozenset[tuple[Sampling, tuple[int, ...]]] = frozenset()
    _warned: set[str] = field(default_factory=set)

    @classmethod
    def split(cls, arguments: Mapping[str, Any]) -> tuple["EarlierRun", dict[str, Any]]:
        """The earlier run, and the arguments that are left."""
        left = {name: value for name, value in arguments.items() if name not in _OUTCOMES}
        of_the_bundle = {name: left.pop(name) for name in _OF_THE_BUNDLE if name in left}
        entries = left.pop("generation", None) or ()
        try:
            budgets = frozenset(entry["max_new_tokens"] for entry in entries)
            samplings = frozenset(map(_sampling_of, entries))
        except (KeyError, TypeError):
            raise TcrError(
                "`generation` must be as a run recorded it. Leave it out, and use --gen_kwargs."
            ) from None
        return cls(arguments.get("run"), of_the_bundle, budgets, samplings), left

    def check_bundle(self, record: Mapping[str, Any]) -> None:
        for name, value in self.of_the_bundle.items():
            if record.get(name) != value:
                raise TcrError(
                    f"You gave {name}={value!r}, as a run records it, but these settings and their "
                    f"bundle lead to {record.get(name)!r}. To repeat that run, use its settings "
                    f"and its bundle. For another run, leave `{name}` out."
                )

    def budget(self, asked: int) -> int:
        return self._recorded("token budget", asked, self.budgets)

    def policy(self, asked: Policy) -> Policy:
        pair = (asked.sampling, asked.dola_layers)
        sampling, layers = self._recorded("way of sampling", pair, self.samplings)
        return replace(asked, sampling=sampling, dola_layers=layers)

    def _recorded(self, name: str, asked: _Value, recorded: Collection[_Value]) -> _Value:
        """The record doesn't say which task had which value, so it can stand in only for one."""
        if not recorded or asked in recorded:
            return asked
        if len(recorded) > 1:
            raise TcrError(
                f"The recorded run had more than one {name}, and this request has none of them. "
                "Give that run's tasks and generation settings, or leave `generation` out."
            )
        if name not in self._warned:
            self._warned.add(name)
            logger.warning(
                "The recorded %s replaces this run's. To use your own, leave `generation` out.",
                name,
            )
        return next(iter(recorded))


def _sampling_of(entry: Mapping[str, Any]) -> tuple[Sampling, tuple[int, ...]]:
    values = {item.name: entry[item.name] for item in fields(Sampling)}
    values["eos_token_ids"] = tuple(values["eos_token_ids"])
    return Sampling(**values), tuple(entry["dola_layers"])
