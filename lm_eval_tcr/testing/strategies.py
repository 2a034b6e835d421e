"""Hypothesis strategies."""

from typing import TYPE_CHECKING

from lm_eval_tcr.problems import Family, Problem, get_family

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def problems(family: Family | str, max_hops: int = 8) -> "SearchStrategy[Problem]":
    """A family's problems. A failing one shrinks toward fewer hops."""
    from hypothesis import strategies  # slow to import, and `tcr check` does without it

    chosen = get_family(family) if isinstance(family, str) else family
    hops = strategies.integers(1, min(max_hops, chosen.max_hops))
    return strategies.builds(chosen.draw, hops, strategies.integers(0, 2**32))
