import pytest
from typer.testing import CliRunner

from lm_eval_tcr import TcrError
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.problems.discovery import suggest_task


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ("generate parity_50", "parity_nl_50"),
        ("generate parity-nl-50", "parity_nl_50"),
        ("generate moas10", "moas_10"),
        ("generate MOAS", "moas"),
        ("generate tcr_papr", "tcr_paper"),
        ("check pairty_nl", "parity_nl"),
        ("check objc_4", "objc"),
    ],
)
def test_a_misspelt_task_gets_a_suggestion(arguments, meant):
    with pytest.raises(TcrError, match=rf"Did you mean {meant}\?"):
        CliRunner().invoke(build_app(), arguments.split(), catch_exceptions=False)


def test_a_name_like_no_other_gets_none():
    assert suggest_task("hellaswag") is None
