"""What a user may set on a task: `--metadata` and `--gen_kwargs`, checked."""

import difflib
import logging
import re
from collections.abc import Collection, Container
from dataclasses import dataclass
from numbers import Real
from typing import Any

from lm_eval_tcr.alignment.verdict import checked_reader
from lm_eval_tcr.decoding.generation import BUDGET_NAMES, NUMBERS, checked_number, refuse_misspelt
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import SPLITS, Family, families
from lm_eval_tcr.problems.difficulty import described

logger = logging.getLogger(__name__)

MAX_PROBLEMS = 100_000
BIG_GSM_FILE = "big_gsm_file"
SETTING_NAMES = ("data_seed", "num_problems", "split", "reader", BIG_GSM_FILE)

# Other tasks and models may read these, so they can't be refused.
_LOOKALIKES = {"seed": "data_seed"} | dict.fromkeys(
    ("limit", "n", "n_samples", "num_samples", "samples"), "num_problems"
)


def whole_number(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    is_digits = isinstance(value, str) and re.fullmatch("[0-9]{1,100}", value)
    is_whole = isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0
    number = int(value) if is_digits or is_whole else None
    if number is None or number < lowest or (highest is not None and number > highest):
        limits = f"{lowest} or more" if highest is None else f"from {lowest} to {highest:,}"
        raise TcrError(f"{name} is {value!r}; it must be a whole number, {limits}.")
    return number


def refuse_misspelt_settings(metadata: dict[str, Any]) -> None:
    """Metadata also holds the model's arguments, so only a near miss can be called a mistake."""
    # The others are too short to tell a slip from another word.
    long_names = [name for name in SETTING_NAMES if "_" in name]
    for key in metadata.keys() - set(SETTING_NAMES):
        if meant := difflib.get_close_matches(str(key).lower(), long_names, n=1, cutoff=0.85):
            raise TcrError(f"The metadata has {key!r}, which no task reads. Write {meant[0]}.")


def warn_of_unread_settings(metadata: dict[str, Any], model_arguments: Container[str]) -> None:
    for key, meant in _LOOKALIKES.items():
        if key in metadata and key not in model_arguments and meant not in metadata:
            logger.warning("The metadata's %s does not change the problems; %s does.", key, meant)


def at_difficulty(family: Family, metadata: dict[str, Any]) -> Family:
    """The family at the settings that the metadata gives. Its name may give others."""
    for key in metadata.keys() - family.settings.keys():
        if meant := difflib.get_close_matches(str(key).lower(), family.settings, n=1, cutoff=0.8):
            raise TcrError(
                f"The metadata has {key!r}, which {family.name} lacks. Write {meant[0]}."
            )
    given = {
        name: whole_number(name, metadata[name], setting.lowest, setting.highest)
        for name, setting in family.settings.items()
        if name in metadata
    }
    for name, value in given.items():
        if family.difficulty[name] not in (value, family.settings[name].default):
            raise TcrError(f"The metadata has {name}={value}, against {family.name}. Keep one.")
    return family.with_difficulty(**given)


def check_difficulty_settings(
    chosen: Collection[Family], metadata: dict[str, Any], model_arguments: Container[str]
) -> None:
    """For a whole run, where the model's arguments can be told from the rest of the metadata."""
    read = {name for family in chosen for name in family.settings}
    if shared := [name for name in read if name in model_arguments]:
        raise TcrError(
            f"{shared[0]} sets a task's difficulty, but stands in the model's arguments. "
            "Give it in the metadata."
        )
    known = {*read, *SETTING_NAMES, *_LOOKALIKES, "version"}
    unread = [key for key in metadata if key not in known and key not in model_arguments]
    if not unread:
        return
    settings = {name for family in families().values() for name in family.settings}
    for key in unread:
        is_number = re.fullmatch("[0-9]+", str(metadata[key]))
        if key in settings or (read and (is_number or key == "difficulty")):
            takes = dict.fromkeys(f"{f.base.name} takes {described(f.settings)}" for f in chosen)
            fault = f"The metadata's {key} changes none of these problems: {'; '.join(takes)}."
            if read:
                raise TcrError(fault)
            logger.warning("%s", fault)


def reader_of(metadata: dict[str, Any]) -> str:
    return checked_reader(metadata.get("reader", "any"))


@dataclass(frozen=True)
class DataSettings:
    """Which of a task's problems to draw."""

    data_seed: int
    num_problems: int
    split: str

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> "DataSettings":
        refuse_misspelt_settings(metadata)
        split = metadata.get("split", "test")
        if split not in SPLITS:
            raise TcrError(f"split is {split!r}; it must be one of {', '.join(SPLITS)}.")
        return cls(
            whole_number("data_seed", metadata.get("data_seed", 0), 0),
            whole_number("num_problems", metadata.get("num_problems", 100), 1, MAX_PROBLEMS),
            split,
        )


def read_generation(asked: Any) -> dict[str, Any]:
    """One source's generation settings, with its token budget under the name `max_gen_toks`."""
    if not isinstance(asked, dict):
        raise TcrError(f"Generation settings must be names with values, not {asked!r}.")
    settings = {k: v for k, v in asked.items() if v is not None}
    refuse_misspelt(settings)
    budgets = {k: whole_number(k, settings.pop(k), 1) for k in BUDGET_NAMES if k in settings}
    if len(set(budgets.values())) > 1:
        raise TcrError(f"The token budget is given twice ({' and '.join(budgets)}). Keep one.")
    if budgets:
        # lm-eval's back ends disagree on which of the names they read, but all read this one.
        settings["max_gen_toks"] = next(iter(budgets.values()))
    if "do_sample" in settings:
        if settings["do_sample"] not in (True, False):
            raise TcrError(f"do_sample is {settings['do_sample']!r}; it must be true or false.")
        settings["do_sample"] = bool(settings["do_sample"])
    for name in NUMBERS.keys() & settings.keys():
        settings[name] = checked_number(name, settings[name])
    return settings


def overridden(settings: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """A later temperature says whether to sample, whatever an earlier `do_sample` said."""
    dropped = {"do_sample"} if "temperature" in later else set()
    if later.get("do_sample") and settings.get("temperature") == 0:
        dropped.add("temperature")
    return {k: v for k, v in settings.items() if k not in dropped} | later


def greedy_unless_asked(settings: dict[str, Any]) -> dict[str, Any]:
    """Say outright whether to sample, since back ends and the response cache guess differently.

    A sampled run's unset temperature stays unset, for `tcr-hf` to take from the model.
    """
    if settings.get("do_sample", settings.get("temperature", 0.0) > 0):
        return settings | {"do_sample": True}
    return settings | {"do_sample": False, "temperature": 0.0}
