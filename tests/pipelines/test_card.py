"""The cards that ship say what their fits measured."""

import pytest

from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.pipelines.fit.card import card, with_abstaining, with_focus
from lm_eval_tcr.storage.fits import AbstainingFile, FitFile, FocusFile


def fit_of(name):
    return FitFile.read(load_bundle(name).folder / FitFile.NAME)


@pytest.mark.parametrize("name", ["smollm2-135m", "smollm2-360m"])
def test_a_shipped_card_is_that_of_its_fit(name):
    folder = load_bundle(name).folder
    expected = with_focus(card(fit_of(name)), FocusFile.read(folder / FocusFile.NAME))
    if name == "smollm2-360m":
        expected = with_abstaining(expected, AbstainingFile.read(folder / AbstainingFile.NAME))
    assert (folder / "README.md").read_text("utf-8") == expected


def test_a_gain_a_null_result_and_harm_are_told_apart():
    effects = [line for line in card(fit_of("smollm2-360m")).splitlines() if "a net" in line]
    assert [line.partition("a net ")[2] for line in effects] == [
        "0.23 (-0.23 to 0.68) for each problem. **That does not show a gain.**",
        "1.40 (0.79 to 2.01) for each problem.",
        "-0.64 (-1.15 to -0.12) for each problem. **That shows harm.**",
    ]
