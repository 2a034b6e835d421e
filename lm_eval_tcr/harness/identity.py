"""All that a stored response depends on, apart from its request.

Journals and caches are keyed by it. A new key, or another order, would orphan those of users.
"""

from typing import Any

from lm_eval_tcr.correction.plugins import part_digest, user_parts
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.token_ends import joins_runs
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.fingerprint import weights_digest

# Raise it only if a request would get other tokens.
_DECODER_VERSION = "0.1.0"
_INCIDENTAL = ("_name_or_path", "transformers_version")
_CACHE_KEY = "lm_eval_tcr/settings"


def identity_of(lm: Any) -> dict[str, Any]:
    """`lm` is a `TcrLM`."""
    configs = (lm.model.config.to_dict(), lm.model.generation_config.to_dict())
    described_here = (lm.corrected, lm.model, lm.tokenizer)
    parts = user_parts(lm.decoder.rule).values()
    return (
        lm.corrected.settings
        | {
            "version": _DECODER_VERSION,
            "parts": [part_digest(part, described_here) for part in parts],
            "weights": weights_digest(lm.model),
            "config": digest(
                [{k: v for k, v in c.items() if k not in _INCIDENTAL} for c in configs]
            ),
            "tokenizer": digest(sorted(lm.tokenizer.get_vocab().items()), lm.add_bos_token),
            "think_end_token": lm.think_end_token,
            "max_length": lm.max_length,
            "precision": str((lm.mixed_precision_dtype, lm.softmax_dtype)),
        }
        | _corrections(lm.decoder.rule, lm.decoder.vocabulary)
    )


def run_hash(identity: dict[str, Any]) -> str:
    """Skipped heads bear on one family each, so they are in the keys of its requests instead."""
    return digest({key: value for key, value in identity.items() if key != "skipped_heads"})


def reserve_cache(database: Any, identity: dict[str, Any]) -> bool:
    """Guards `--use_cache`, whose keys are the requests alone and say nothing of the model.

    Marks an unused cache as ours, refuses another's, and says whether it holds responses.
    """
    stored = database.get(_CACHE_KEY)
    if len(database) == (stored is not None):
        database[_CACHE_KEY] = identity
        database.commit()
        return False
    if stored == identity:
        return True
    if stored is None:
        cause = "by a model other than tcr-hf"
    else:
        names = [name for name in stored | identity if stored.get(name) != identity.get(name)]
        cause = f"with other settings ({', '.join(names)})"
        if "combine" in names and stored.get("combine"):
            cause += f", under combine={stored['combine']}"
        if names == ["skipped_heads"] and "skipped_heads" in identity:
            cause += ", as with skip_basic=false, which you can pass to go on with it"
    raise TcrError(
        f"The use_cache file {getattr(database, 'filename', '')} was written {cause}, and its "
        "responses would pass for this run's. Give --use_cache another path."
    )


def _corrections(rule: Rule, vocabulary: Vocabulary) -> dict[str, bool]:
    """The first release got these runs wrong, so what it stored of them must not be reused."""
    adds_a_space = vocabulary.text(*vocabulary.encode("Let")) != "Let"
    corrected = {
        "gold_reads_token_ends": rule.detector == "gold" and joins_runs(vocabulary),
        "guided_first_space": rule.guided and adds_a_space,
    }
    return {name: True for name, applies in corrected.items() if applies}
