"""`python -m lm_eval_tcr` is `tcr`, for launchers that take a module."""

from lm_eval_tcr.cli.main import main

main()
