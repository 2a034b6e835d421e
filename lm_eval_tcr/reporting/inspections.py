"""The folders that hold head maps: those of `tcr inspect` and `tcr fit`."""

from functools import partial
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.reporting.exports import export
from lm_eval_tcr.reporting.figures.head_maps import MAP_LEGEND, draw_maps, role_maps
from lm_eval_tcr.reporting.inspection_view import OF_A_REPAIR, section_of
from lm_eval_tcr.reporting.page import write_page
from lm_eval_tcr.reporting.sections import Block, Chart, Section
from lm_eval_tcr.storage.records import json_values

FILE = "inspection.json"
FORMAT = 1
_OF_AN_INSPECTION, _OF_A_FIT = (FILE, "work/inspect.json"), ("bundle.json", "work/fit.json")


def write_views(data: dict[str, Any], folder: Path) -> None:
    sections = [section_of(data)]
    export(sections, folder, unlisted=OF_A_REPAIR)
    write_page(folder / "report.html", sections)


def has_heads(folder: Path) -> bool:
    return _has_any(folder, *_OF_AN_INSPECTION, *_OF_A_FIT)


def fitted_heads(folder: Path) -> str | None:
    bundle = _read(folder, "bundle.json", "fit") if _has_any(folder, "bundle.json") else None
    return bundle.get("heads") if isinstance(bundle, dict) else None


def head_section(folder: Path) -> Section:
    try:
        if not _has_any(folder, *_OF_AN_INSPECTION):
            return _of_a_fit(folder)
        data = _read(folder, FILE, "inspect")
        if data["format"] != FORMAT:
            raise TcrError(f"{folder / FILE} is not of format {FORMAT}. Upgrade to read it.")
        return section_of(data)
    except TcrError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError):
        raise TcrError(f"{folder} has a damaged file. Repeat the command that wrote it.") from None


def _has_any(folder: Path, *names: str) -> bool:
    return any((folder / name).is_file() for name in names)


def _read(folder: Path, name: str, command: str) -> Any:
    if not _has_any(folder, name):
        raise TcrError(
            f"{folder} has no {name}, so there are no head maps. "
            f"If its tcr {command} was stopped, repeat that command."
        )
    ((_, data),) = json_values(folder / name)
    return data


def _of_a_fit(folder: Path) -> Section:
    located = _read(folder, "work/locate.json", "fit")
    about = "bundle.json" if _has_any(folder, "bundle.json") else "work/model.json"
    model = _read(folder, about, "fit")["model"]
    charts: list[Block] = [
        Chart(
            f"heads-{kind}",
            "{}, error type {}.".format(*kind.split("/")),
            partial(draw_maps, role_maps(roles, (model["layers"], model["heads"])), 3),
        )
        for kind, roles in located.items()
    ]
    return Section(f"Heads of {model['name']}", [MAP_LEGEND, *charts])
