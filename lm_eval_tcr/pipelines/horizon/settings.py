"""What a user may ask of a search for horizons."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import Options, Whole
from lm_eval_tcr.pipelines.settings import Seed, family_and_hops, listed
from lm_eval_tcr.problems import Family
from lm_eval_tcr.problems.discovery import hop_range
from lm_eval_tcr.problems.family import MAX_DEMONSTRATIONS

# Arguments of a back end that may change between a search and its resumption.
_INCIDENTAL = (
    *("api_key", "auth_token", "token", "header", "num_concurrent", "max_retries", "timeout"),
    *("batch_size", "max_batch_size", "device", "journal"),
)
_MAY_BE_SECRET = re.compile("key|token|secret|password|header|url|auth", re.IGNORECASE)


class HorizonSettings(Options):
    tasks: Annotated[list[str], BeforeValidator(listed), Field(min_length=1)]
    model_args: dict[str, Any] = Field(default_factory=dict)
    gen_kwargs: dict[str, Any] = Field(default_factory=dict)
    precision: Annotated[float, Field(gt=0, le=10)] = 0.2
    budget: Annotated[Whole, Field(ge=1)] = 1_000_000
    metric: Literal["chain_correct", "exact_match"] = "chain_correct"
    reader: Literal["any", "template"] = "any"
    chat: bool | None = None
    system: str | None = None
    demonstrations: Annotated[Whole, Field(ge=0, le=MAX_DEMONSTRATIONS)] = 2
    split: Literal["test", "train", "validation"] = "test"
    data_seed: Seed = 0

    def families(self) -> list[tuple[Family, range | None]]:
        """Each with the hop counts that it is held to, if any."""
        found: dict[str, tuple[Family, range | None]] = {}
        for name in self.tasks:
            family, hops = hop_range(name) or family_and_hops(name)
            if isinstance(hops, int) or family.name in found:
                raise TcrError(
                    f"The search chooses the hop counts, so name {family.name} once, alone or "
                    f"with a range, as in {family.name}_2..{family.hop_counts[-1]}."
                )
            found[family.name] = family, hops
        return list(found.values())

    def recorded(self) -> dict[str, Any]:
        """What the responses depend on. An argument that may hold a secret is kept as a hash."""
        names = {"gen_kwargs", "system", "demonstrations", "split", "data_seed"}
        return self.model_dump(include=names) | {
            f"model_args.{name}": digest(str(value)) if _MAY_BE_SECRET.search(name) else str(value)
            for name, value in self.model_args.items()
            if name not in _INCIDENTAL
        }
