"""The second reader, which checks what a response claims, in whatever words.

`text` strips markup, `notation` turns words into signs, and `equations` finds what is equated.
`arithmetic` checks that in any text. A family adds its own checks, for which `sums` and `steps`
follow the two usual kinds of route. `reader` gives the verdict. These names are for a family's use.
"""

from lm_eval_tcr.alignment.claims.arithmetic import (
    asked_expression,
    check,
    check_loose_numbers,
    claim_of,
)
from lm_eval_tcr.alignment.claims.digits import places, wrong_carries, wrong_digits
from lm_eval_tcr.alignment.claims.steps import Hop, Stated, follow_steps, stated
from lm_eval_tcr.alignment.claims.sums import follow_sum
from lm_eval_tcr.alignment.claims.working import Case, Claim, Working

__all__ = [
    "Case",
    "Claim",
    "Hop",
    "Stated",
    "Working",
    "asked_expression",
    "check",
    "check_loose_numbers",
    "claim_of",
    "follow_steps",
    "follow_sum",
    "places",
    "stated",
    "wrong_carries",
    "wrong_digits",
]
