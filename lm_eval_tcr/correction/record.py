"""`config.tcr`: how a rule is written into the results, and how that is passed back as settings."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from lm_eval_tcr.correction.plugins import part_name, user_parts
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.correction.selectors import trained_selector
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import heads_text

# These come from the bundle, so passing them back can only check that it is still the same.
_OF_THE_BUNDLE = ("selector_weights", "scales", "scaled_families")
_OUTCOMES = ("version", "run", "responses", "tokens", "triggers", "changed")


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
    sampling = asdict(policy.sampling) | {"eos_token_ids": list(policy.sampling.eos_token_ids)}
    return sampling | {"max_new_tokens": max_new_tokens, "dola_layers": list(policy.dola_layers)}


@dataclass(frozen=True)
class EarlierRun:
    """What a `config.tcr` that is passed back holds besides settings. Otherwise it is empty."""

    run: str | None
    of_the_bundle: dict[str, Any]
    # As the run was given them, and as it resolved them for each of its tasks.
    gen_kwargs: dict[str, Any]
    generation: list[dict[str, Any]]

    @classmethod
    def split(cls, arguments: Mapping[str, Any]) -> tuple["EarlierRun", dict[str, Any]]:
        """The earlier run, and the arguments that are left."""
        left = {name: value for name, value in arguments.items() if name not in _OUTCOMES}
        of_the_bundle = {name: left.pop(name) for name in _OF_THE_BUNDLE if name in left}
        try:
            generation = json.loads(json.dumps(left.pop("generation", None) or []))
            gen_kwargs = dict(left.pop("gen_kwargs", _common_settings(generation)))
        except (KeyError, TypeError, ValueError):
            raise TcrError(
                "`generation` and `gen_kwargs` are model arguments only as a run recorded them. "
                "Leave them out, and use --gen_kwargs."
            ) from None
        return cls(arguments.get("run"), of_the_bundle, gen_kwargs, generation), left

    def check_bundle(self, record: Mapping[str, Any]) -> None:
        for name, value in self.of_the_bundle.items():
            if record.get(name) != value:
                raise TcrError(
                    f"You gave {name}={value!r}, as a run records it, but these settings and their "
                    f"bundle lead to {record.get(name)!r}. To repeat that run, use its settings "
                    f"and its bundle. For another run, leave `{name}` out."
                )

    def differs(self, run: str, generation: Iterable[dict[str, Any]]) -> bool:
        """Whether a run with this hash and these generation settings is another than this one."""
        if self.generation and any(entry not in self.generation for entry in generation):
            return True
        return self.run not in (None, run)


def _common_settings(generation: list[dict[str, Any]]) -> dict[str, Any]:
    """Stands in for `gen_kwargs`, which the first release didn't record."""
    names = {"max_new_tokens": "max_new_tokens", "eos_token_ids": "eos_token_id"}
    names |= {"do_sample": "do_sample", "repetition_penalty": "repetition_penalty"}
    if all(entry["do_sample"] for entry in generation):
        names |= {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
    if all(entry["dola_layers"] for entry in generation):
        names["dola_layers"] = "dola_layers"
    return {
        argument: generation[0][name]
        for name, argument in names.items()
        if generation and all(entry[name] == generation[0][name] for entry in generation)
    }
