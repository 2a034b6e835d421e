"""All that a stored response depends on, apart from its request.

Journals and caches are keyed by it. A new key, or another order, would orphan those of users.
"""

from typing import Any

from lm_eval_tcr.correction.plugins import part_digest, user_parts
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.token_ends import joins_runs
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.runtime.fingerprint import weights_digest

# Raise it only if a request would get other tokens.
_DECODER_VERSION = "0.1.0"
_INCIDENTAL = ("_name_or_path", "transformers_version")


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


def _corrections(rule: Rule, vocabulary: Vocabulary) -> dict[str, bool]:
    """The first release got these runs wrong, so what it stored of them must not be reused."""
    adds_a_space = vocabulary.text(*vocabulary.encode("Let")) != "Let"
    corrected = {
        "gold_reads_token_ends": rule.detector == "gold" and joins_runs(vocabulary),
        "guided_first_space": rule.guided and adds_a_space,
    }
    return {name: True for name, applies in corrected.items() if applies}
