"""One prompt decoded plainly and then corrected, shown as it is written."""

from dataclasses import asdict
from typing import Any

from rich.text import Text

from lm_eval_tcr.alignment import align
from lm_eval_tcr.alignment.thinking import with_opening
from lm_eval_tcr.cli import model_options
from lm_eval_tcr.corrected_model import CorrectedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.prompts import STOP
from lm_eval_tcr.reporting.error_view import error_in_context, error_title
from lm_eval_tcr.reporting.terminal import console, printable
from lm_eval_tcr.runs.logs.settings import own_rule
from lm_eval_tcr.storage.traces import Response, Trigger


def load_and_show(
    model: str | None,
    prompt: str | Problem,
    model_args: str,
    gen_kwargs: str,
    chat: bool | None,
    **style: Any,
) -> None:
    """`style` holds further fields of `PromptStyle`. An unset `chat` follows the model."""
    generation = model_options.generation_settings(gen_kwargs)
    corrected, style["chat_template_args"] = model_options.load_model(model, model_args)
    style["chat"] = bool(corrected.tokenizer.chat_template) if chat is None else chat
    show(corrected, prompt, PromptStyle(**style), **generation)


def show(
    corrected: CorrectedModel, prompt: str | Problem, style: PromptStyle, **generation: Any
) -> None:
    out, settings = console(), corrected.settings
    out.rule("Problem" if isinstance(prompt, Problem) else "Prompt")
    out.print(printable(prompt.question if isinstance(prompt, Problem) else prompt))
    family = prompt.family.name if isinstance(prompt, Problem) else None
    rule = f", {own} (our rule, not the paper's)" if (own := own_rule(settings, family)) else ""
    runs = {f"mode={settings['mode']}{rule}": corrected}
    if settings["mode"] != "base":
        same = {name: settings[name] for name in ("seed", "guided")}
        plain = CorrectedModel(corrected.model, corrected.tokenizer, mode="base", **same)
        runs = {"mode=base": plain} | runs
    for title, model in runs.items():
        out.rule(title + (", guided" if settings["guided"] else ""))
        skipped = () if model is corrected else ("dola_layers",)
        (response,) = model.generate(
            prompt,
            on_text=lambda _, text, trigger: out.print(
                _marked(text, trigger), end="", soft_wrap=True
            ),
            **asdict(style),
            **{name: value for name, value in generation.items() if name not in skipped},
        )
        out.print("\n")
        if model.settings["detector"]:
            out.print(_interventions(response))
        if response.focus:
            out.print(f"{response.focus}.")
        if response.stop_reason == "length":
            out.print("Cut off at the token budget; --gen-kwargs max_new_tokens=N raises it.")
        if isinstance(prompt, Problem):
            text = response.text.split(STOP[0])[0]
            if not settings["guided"]:
                text = with_opening(style.request(model.tokenizer, prompt).prompt, text)
            out.print(_verdict(prompt, text, out.width))


def _marked(text: str, trigger: Trigger | None) -> Text:
    """A change is spelled out, so that it shows without colour too."""
    if trigger is None:
        return Text(printable(text))
    if not trigger.changed:
        return Text(printable(text), "underline")
    before = printable(trigger.before).replace("\n", "\\n")
    return Text.assemble((f"[-{before}-]", "red"), (printable(text), "bold green"))


def _interventions(response: Response) -> Text:
    changes = [trigger for trigger in response.triggers if trigger.changed]
    text = Text(
        f"{len(response.triggers)} triggers (underlined), {len(changes)} of which changed "
        "the token ([-removed-]written)."
    )
    for trigger in changes:
        votes = ", ".join(f"{h} {v!r}" for h, v in zip(trigger.heads, trigger.votes, strict=True))
        text.append(
            f"\n  token {trigger.position}, entropy {trigger.entropy:.2f}: "
            f"{trigger.before!r} -> {trigger.after!r}" + (f"; votes: {votes}" if votes else "")
        )
    return text


def _verdict(problem: Problem, response: str, width: int) -> Text:
    result = align(problem, response)
    answer = printable(result.answer) if result.answer is not None else "none"
    text = Text(f"Chain: {result.status}. Answer: {answer} (the right one is {problem.answer}).")
    if error := result.error:
        hop = "" if error.hop is None else f" at hop {error.hop}"
        text.append(f"\nFirst error{hop}: {error_title(error, result.reader)}\n", "bold")
        text.append(error_in_context(response, error, width))
    return text
