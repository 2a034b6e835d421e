"""Turning a family's three files into a `Family`."""

import codecs
import hashlib
import re
import sys
import types
from pathlib import Path
from typing import Any

import jinja2
import yaml
from jinja2.runtime import Macro

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.difficulty import Setting, read_settings
from lm_eval_tcr.problems.family import ANSWER_KINDS, Family, Files
from lm_eval_tcr.problems.faults import blame
from lm_eval_tcr.problems.grammar import ANSWER, STEP_NUMBER, read_grammar
from lm_eval_tcr.problems.questions import either
from lm_eval_tcr.problems.rewordings import Rewordings
from lm_eval_tcr.problems.slots import INTEGER, Kind
from lm_eval_tcr.problems.taxonomy import read_taxonomy

MAX_FILE_BYTES = 1_000_000
# Task names that belong to no family.
BIG_GSM = "big_gsm"
PAPER_TAG = "tcr_paper"


def check_name(name: str) -> None:
    if name in (BIG_GSM, PAPER_TAG):
        raise TcrError(f"{name} already names other tasks; give the family another name")
    if not re.fullmatch(r"[a-z][a-z0-9]{0,29}(_[a-z0-9]{1,30}){0,5}", name) or re.search(
        r"_\d+$", name
    ):
        raise TcrError(
            f"{name!r:.80} can't name a family; use a short name in lower-case letters, digits "
            "and underscores, such as card_swaps, that doesn't end in a hop count such as _10"
        )


def files_of(pack: Path, name: str) -> Files:
    return Files(
        pack / "tasks" / f"{name}.py",
        pack / "templates" / f"{name}.jinja",
        pack / "error_taxonomy" / f"{name}.yaml",
    )


def read_source(path: Path) -> str:
    with blame(path):
        if not path.is_file():
            raise TcrError("this file is missing; a family needs all three of its files")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise TcrError(f"the limit for a family's file is {MAX_FILE_BYTES:,} bytes")
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = data.decode("utf-16" if wide else "utf-8-sig")
        except UnicodeDecodeError:
            raise TcrError("this is not UTF-8 text; save it as UTF-8") from None
        return re.sub(r"\r\n?", "\n", text).rstrip("\n") + "\n"


def run_source(path: Path, source: str) -> dict[str, Any]:
    module = types.ModuleType(f"_tcr_{path.parent.name}_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    exec(compile(source, str(path), "exec"), module.__dict__)
    return module.__dict__


def _has_settings(code: dict[str, Any]) -> bool:
    """A family may have a constant of its own that is called DIFFICULTY."""
    declared = code.get("DIFFICULTY")
    values = declared.values() if isinstance(declared, dict) else [declared]
    return "difficulty_of" in code or any(isinstance(value, Setting) for value in values)


def _settings(code: dict[str, Any]) -> dict[str, Any]:
    for name in ("sample", "solve"):
        if not callable(code.get(name)):
            raise TcrError(f"it must define a function {name}()")
    kinds = code.get("SLOTS", {})
    if not isinstance(kinds, dict) or not all(isinstance(k, Kind) for k in kinds.values()):
        raise TcrError('SLOTS must map names to kinds, as in {"name": NAME}')
    if STEP_NUMBER in kinds:
        raise TcrError(f"{STEP_NUMBER} is the step number; give this slot another name")
    answer = kinds.get(ANSWER, INTEGER)
    if answer.name not in ANSWER_KINDS:
        raise TcrError(f"the answer can't be {answer}; use INTEGER, WORD, NAME, WORDS or choice()")
    if code.get("BALANCED") and not answer.choices:
        raise TcrError("BALANCED needs an answer that is a choice()")
    max_hops = code.get("MAX_HOPS", 1000)
    if type(max_hops) is not int or max_hops < 1:
        raise TcrError("MAX_HOPS must be a whole number from 1")

    def counts(name: str, value: object) -> tuple[int, ...]:
        if (
            not isinstance(value, list | tuple | range)
            or not value
            or not all(type(hops) is int and 1 <= hops <= max_hops for hops in value)
        ):
            raise TcrError(f"{name} must give hop counts from 1 to {max_hops}, not {value!r:.60}")
        return tuple(dict.fromkeys(value))

    settings = read_settings(code.get("DIFFICULTY", {})) if _has_settings(code) else {}
    if settings and not callable(code.get("difficulty_of")):
        raise TcrError(
            "DIFFICULTY needs a function difficulty_of(), from the facts to the settings"
        )
    paper_hops = code.get("PAPER_HOPS")
    return {
        "hop_counts": counts("HOP_COUNTS", code.get("HOP_COUNTS")),
        "paper_hops": None if paper_hops is None else counts("PAPER_HOPS", [paper_hops])[0],
        "max_hops": max_hops,
        "demo_hops": counts("DEMO_HOPS", code.get("DEMO_HOPS", [min(h, max_hops) for h in (3, 4)])),
        "balanced": bool(code.get("BALANCED")),
        "kinds": kinds,
        "sampler": code["sample"],
        "solver": code["solve"],
        "oracle": code.get("oracle"),
        "settings": settings,
        "difficulty": {name: setting.default for name, setting in settings.items()},
        "difficulty_of": code.get("difficulty_of") if settings else None,
        "guesser": code["guess_rate"] if callable(code.get("guess_rate")) else None,
    }


def _module(path: Path, source: str, **names: Any) -> Any:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    code = environment.compile(source, filename=str(path))
    return jinja2.Template.from_code(environment, code, {**environment.globals, **names}).module


def _rewordings(template: Path) -> Rewordings | None:
    path = template.with_suffix(".questions.jinja")
    if not path.exists():
        return None
    with blame(path):
        exported = vars(_module(path, read_source(path), either=either))
    return Rewordings(path, {k: v for k, v in exported.items() if isinstance(v, Macro)})


def _template(path: Path, source: str) -> Any:
    module = _module(path, source)
    if not callable(getattr(module, "question", None)):
        raise TcrError("it must define a macro question(), which takes the facts from sample()")
    return module


def load_family(pack: Path, name: str) -> Family:
    files = files_of(pack, name)
    with blame(files.code):
        check_name(name)
    code, template, taxonomy = sources = [read_source(path) for path in files]
    with blame(files.code):
        settings = _settings(run_source(files.code, code))
    with blame(files.template):
        module = _template(files.template, template)
        grammar = read_grammar(module, settings["kinds"])
    with blame(files.taxonomy):
        error_types = read_taxonomy(yaml.safe_load(taxonomy), grammar)
    family = Family(
        name=name,
        # The letter keeps a table from printing the hash as a number.
        version="v" + hashlib.sha256("\0".join(sources).encode()).hexdigest()[:10],
        files=files,
        grammar=grammar,
        taxonomy=error_types,
        question_macro=module.question,
        question_rewordings=_rewordings(files.template),
        **settings,
    )
    family.draw(family.demo_hops[0], 0)  # most faults show on any problem: report them now
    _ = family.guess_rate
    return family
