"""The first error and the final answer of a response, whole or token by token. Needs no model."""

from lm_eval_tcr.alignment.aligner import Alignment, align
from lm_eval_tcr.alignment.follower import Follower
from lm_eval_tcr.alignment.guide import Guide
from lm_eval_tcr.alignment.reader import Reader
from lm_eval_tcr.alignment.verdict import FirstError

__all__ = ["Alignment", "FirstError", "Follower", "Guide", "Reader", "align"]
