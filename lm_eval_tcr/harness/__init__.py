"""All that touches lm-eval: the start-up hook, the task classes and the `tcr-hf` model."""
