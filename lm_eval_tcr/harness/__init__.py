"""All that touches lm-eval: registration, the task classes and the `tcr-hf` model."""

from lm_eval_tcr.harness.registration import register

__all__ = ["register"]
