"""Finding families: the paper's, those in TCR_TASK_PATH, installed ones, then our extra ones."""

import difflib
import functools
import logging
import os
import re
import string
import sys
from importlib import metadata, util
from pathlib import Path

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.difficulty import read_suffix
from lm_eval_tcr.problems.family import Family
from lm_eval_tcr.problems.faults import PackError
from lm_eval_tcr.problems.loading import BIG_GSM, PAPER_TAG, files_of, load_family

logger = logging.getLogger(__name__)

PATH_VARIABLE = "TCR_TASK_PATH"
ENTRY_POINT_GROUP = "lm_eval_tcr.packs"


def built_in_pack() -> Path:
    package = Path(__file__).resolve().parent.parent
    return package / "pack" if (package / "pack" / "tasks").is_dir() else package.parent


def extra_pack() -> Path:
    """Our families that are not the paper's. A user's family of the same name replaces one."""
    return built_in_pack() / "extra_families"


def _names_in(pack: Path) -> list[str]:
    paths = sorted((pack / "tasks").glob("*.py"))
    return [path.stem for path in paths if not path.name.startswith(("_", "."))]


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def user_packs() -> list[Path]:
    entries = [entry.strip() for entry in os.environ.get(PATH_VARIABLE, "").split(os.pathsep)]
    packs = dict.fromkeys(Path(os.path.expanduser(entry)).resolve() for entry in entries if entry)
    return [pack for pack in packs if pack not in (built_in_pack(), extra_pack())]


@functools.cache
def _installed_packs(search_path: tuple[str, ...]) -> dict[str, Path | None]:
    """The folder of the package that each entry point names, which is not imported."""
    packs: dict[str, Path | None] = {}
    for entry in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.value):
        package, *inner = entry.value.strip().split(".")
        spec = util.find_spec(package) if package.isidentifier() else None
        folders = (Path(f, *inner) for f in (spec and spec.submodule_search_locations) or ())
        packs[entry.value] = next(
            (folder.resolve() for folder in folders if _names_in(folder)), None
        )
    return packs


def locations() -> tuple[dict[str, Path], list[str]]:
    """Each family's pack, and what is wrong with the search path. Loads nothing."""
    found = dict.fromkeys(_names_in(built_in_pack()), built_in_pack())
    installed = _installed_packs(tuple(sys.path))
    faults = [
        f"an entry point in {ENTRY_POINT_GROUP} names {name}, which is no package with tasks/*.py"
        for name, pack in installed.items()
        if pack is None
    ]
    for pack in dict.fromkeys([*user_packs(), *filter(None, installed.values())]):
        if not (names := _names_in(pack)):
            faults.append(
                f"{PATH_VARIABLE} lists {pack}, which has no tasks/*.py; "
                "list the folder that holds tasks, templates and error_taxonomy"
            )
        for name in names:
            if found.setdefault(name, pack) != pack:
                faults.append(
                    f"{files_of(pack, name).code} is left out: {found[name]} already has a "
                    f"family {name}; rename it"
                )
    return found | {n: extra_pack() for n in _names_in(extra_pack()) if n not in found}, faults


def _packs() -> dict[str, Path]:
    found, faults = locations()
    for fault in faults:
        _warn_once(fault)
    return found


@functools.cache
def _load(pack: Path, name: str, stamp: object) -> Family | PackError:
    try:
        return load_family(pack, name)
    except PackError as error:
        return error


def _current(pack: Path, name: str) -> Family | PackError:
    """Load a family once, and again after its files are edited."""
    stats = [path.stat() for path in files_of(pack, name) if path.is_file()]
    return _load(pack, name, tuple((stat.st_mtime_ns, stat.st_size) for stat in stats))


def families() -> dict[str, Family]:
    """Every family that loads. A broken one is reported once, and left out."""
    loaded = {}
    for name, pack in _packs().items():
        family = _current(pack, name)
        if isinstance(family, Family):
            loaded[name] = family
        else:
            _warn_once(f"The family {name} is left out. {family}")
    return loaded


def default_families() -> list[str]:
    """What a command works on when it is given no tasks: the paper's, and TCR_TASK_PATH's."""
    packs, chosen = _packs(), (built_in_pack(), *user_packs())
    return [name for name in families() if packs[name] in chosen]


def _base_and_settings(name: str, packs: dict[str, Path]) -> tuple[str, dict[str, int]] | None:
    """For a family's name, which may end in settings of its difficulty."""
    if name in packs:
        return name, {}
    for base in sorted(packs, key=len, reverse=True):
        if name.startswith(base) and (values := read_suffix(name[len(base) :])):
            family = _current(packs[base], base)
            if isinstance(family, PackError) or family.settings:
                return base, values
    return None


def is_family(name: str) -> bool:
    """Whether it has the form of a family's name. Its files or its settings may be at fault."""
    return _base_and_settings(name, locations()[0]) is not None


def pack_of(name: str) -> Path | None:
    packs = locations()[0]
    found = _base_and_settings(name, packs)
    return packs[found[0]] if found else None


def suggest_task(name: str) -> str | None:
    """The family, task or tag that a misspelt name most likely stands for."""
    name = name[:80].strip().lower()
    stem = name.rstrip(string.digits)
    hops = name.removeprefix(stem)
    families = list(locations()[0])
    known = [*families, BIG_GSM, PAPER_TAG]
    close = difflib.get_close_matches(stem.rstrip("-_ "), known, n=1)
    if not close:
        return None
    return f"{close[0]}_{hops}" if hops and close[0] in families else close[0]


def _no_such_family(name: str, asked: str) -> TcrError:
    close = suggest_task(asked)
    hint = f". Did you mean {close}?" if close and close != asked else ""
    return TcrError(
        f"there is no task family {name!r:.80}; choose from {', '.join(_packs())}, "
        f"or add its folder to {PATH_VARIABLE}{hint}"
    )


def get_family(name: str) -> Family:
    packs = _packs()
    if not (found := _base_and_settings(name, packs)):
        raise _no_such_family(name, name)
    base, values = found
    family = _current(packs[base], base)
    if isinstance(family, PackError):
        raise PackError(str(family)) from family.__cause__
    return family.with_difficulty(**values)


def parse_task(name: str) -> tuple[Family, int]:
    """The family and hop count of a name such as `card_swaps_20`."""
    match = re.fullmatch(r"(.+)_(-?[0-9]{1,30})", name)
    if not is_family(stem := match[1] if match else name):
        raise _no_such_family(stem, name)
    family = get_family(stem)
    if not match:
        raise TcrError(f"{name} needs a hop count, as in {name}_{family.hop_counts[0]}")
    family.check_hops(int(match[2]))
    return family, int(match[2])


def hop_range(name: str) -> tuple[Family, range] | None:
    """For a name such as `moas_2..8`, which includes both ends. None for any other name."""
    match = re.fullmatch(r"(.+)_(-?[0-9]{1,30})\.\.(-?[0-9]{1,30})", name)
    if not match or not is_family(match[1]):
        return None
    (family, first), (_, last) = (parse_task(f"{match[1]}_{end}") for end in match.groups()[1:])
    if first > last:
        raise TcrError(f"{name} runs backwards; write {family.name}_{last}..{first}")
    return family, range(first, last + 1)


def tasks_in_range(name: str) -> list[str]:
    """Empty if the name is no range."""
    found = hop_range(name)
    return [f"{found[0].name}_{hops}" for hops in found[1]] if found else []


def family_name(task: str) -> str:
    """What stands before a task's hop count. Unlike `parse_task`, it loads and checks nothing."""
    return task.rpartition("_")[0]


def paper_tasks() -> list[str]:
    """The paper's Table 2 column, which no pack of the user's can add to."""
    built_in = [_current(built_in_pack(), name) for name in _names_in(built_in_pack())]
    return [f"{f.name}_{f.paper_hops}" for f in built_in if isinstance(f, Family) and f.paper_hops]
