"""Property tests of task families and error classifiers, for `tcr check` and for pytest."""

from lm_eval_tcr.testing.classifiers import ClassifierReport, Trial, check_classifier
from lm_eval_tcr.testing.contract import PROPERTIES, Failure, check_family
from lm_eval_tcr.testing.mutations import Corruption, corruptions
from lm_eval_tcr.testing.strategies import problems

__all__ = [
    "PROPERTIES",
    "ClassifierReport",
    "Corruption",
    "Failure",
    "Trial",
    "check_classifier",
    "check_family",
    "corruptions",
    "problems",
]
