"""Guards `--use_cache`, whose keys are the requests alone and say nothing of the model."""

from typing import Any

from lm_eval_tcr.errors import TcrError

_SETTINGS_KEY = "lm_eval_tcr/settings"


def claim(database: Any, settings: dict[str, Any]) -> bool:
    """Marks an unused cache as ours, refuses another's, and says whether it holds responses."""
    stored = database.get(_SETTINGS_KEY)
    if len(database) == (stored is not None):
        database[_SETTINGS_KEY] = settings
        database.commit()
        return False
    if stored == settings:
        return True
    if stored is None:
        cause = "by a model other than tcr-hf"
    else:
        names = [name for name in stored | settings if stored.get(name) != settings.get(name)]
        cause = f"with other settings ({', '.join(names)})"
        if "combine" in names and stored.get("combine"):
            cause += f", under combine={stored['combine']}"
    if stored is not None and names == ["skipped_heads"] and "skipped_heads" in settings:
        cause += ", as with skip_basic=false, which you can pass to go on with it"
    raise TcrError(
        f"The use_cache file {getattr(database, 'filename', '')} was written {cause}, and its "
        "responses would pass for this run's. Give --use_cache another path."
    )
