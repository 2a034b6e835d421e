"""`tcr demo` and `tcr ask`."""

import copy

import pytest
from typer.testing import CliRunner

from lm_eval_tcr import CorrectedModel, Response, TcrError
from lm_eval_tcr.cli.first_look import show
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.problems import get_family

HEADS = "heads=0:1+2:3+3:0,selector=ranked"


def tcr(*arguments):
    return CliRunner().invoke(build_app(("demo", "ask")), arguments, catch_exceptions=False).stdout


@pytest.mark.slow
def test_demo_marks_the_first_error_and_the_interventions(saved_model):
    arguments = f"pretrained={saved_model},{HEADS},guided=true"
    output = tcr("demo", "--task", "parity_nl_3", "--model-args", arguments)
    plain, corrected = output.split("mode=tcr, guided")
    assert "First error at hop" in plain
    assert "triggers" not in plain
    assert "votes: 0:1" in corrected


@pytest.mark.slow
def test_ask_keeps_text_as_text_and_checks_a_tasks_question(saved_model):
    short = ["--model-args", HEADS, "--gen-kwargs", "max_new_tokens=60,temperature=3,top_k=0"]
    output = tcr("ask", saved_model, "[bold]hi[/] \x1b[2J", *short)
    assert "[bold]hi[/] \\x1b[2J" in output
    assert all(char in "\n\t" or char >= " " for char in output)
    assert "Chain:" not in output
    (problem,) = get_family("moas").problems(2, 1, "train")
    assert f"the right one is {problem.answer}" in tcr("ask", saved_model, problem.question, *short)


def test_mistakes_are_named(saved_model, tmp_path):
    with pytest.raises(TcrError, match="No heads are known"):
        tcr("ask", saved_model, "Hi")
    with pytest.raises(TcrError, match="name=value"):
        tcr("ask", saved_model, "Hi", "--model-args", "heads=0:1,2:3")
    with pytest.raises(TcrError, match="can't be loaded"):
        tcr("ask", str(tmp_path), "Hi", "--model-args", HEADS)


def test_thinking_that_the_template_opened_is_no_answer(llama, tokenizer, monkeypatch, capsys):
    problem, opening = get_family("moas").draw(2, 0), copy.deepcopy(tokenizer)
    opening.chat_template += "<think>\n"
    cut_off = Response(f"So the answer is {problem.answer}. Wait,", [], "length")
    monkeypatch.setattr(CorrectedModel, "generate", lambda *_, **__: [cut_off])
    show(CorrectedModel(llama, opening, mode="base"), problem, PromptStyle(chat=True))
    assert "Answer: none" in capsys.readouterr().out
