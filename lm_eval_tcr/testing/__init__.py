"""The contract that every task family keeps, for `tcr check` and for your own pytest suite."""

from lm_eval_tcr.testing.contract import PROPERTIES, Failure, check_family
from lm_eval_tcr.testing.mutations import Corruption, corruptions
from lm_eval_tcr.testing.strategies import problems

__all__ = ["PROPERTIES", "Corruption", "Failure", "check_family", "corruptions", "problems"]
