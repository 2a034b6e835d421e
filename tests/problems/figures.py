"""The paper's worked examples."""

from pathlib import Path

import yaml

from lm_eval_tcr.problems import Problem, get_family

FIGURES = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
BUILT_IN = sorted(FIGURES)


def figure(family: str) -> Problem:
    problem = get_family(family).read(FIGURES[family]["question"])
    assert problem is not None
    return problem
