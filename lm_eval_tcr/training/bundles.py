"""Reads a bundle: a folder whose `bundle.json` names a model, its heads and their settings."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_tcr.decoding.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import Head, parse_heads

logger = logging.getLogger(__name__)

FORMAT = 1
SHIPPED = Path(__file__).parent / "shipped"


@dataclass(frozen=True)
class Bundle:
    name: str
    model: str
    layers: int
    heads_per_layer: int
    heads: tuple[Head, ...]
    selector: str | None
    tau: float | None
    source: str

    def check_shape(self, layers: int, heads_per_layer: int) -> None:
        if (layers, heads_per_layer) != (self.layers, self.heads_per_layer):
            raise TcrError(
                f"The bundle {self.name} is for {self.model}, with {self.layers} layers of "
                f"{self.heads_per_layer} heads, but this model has {layers} of {heads_per_layer}. "
                "Give its own bundle, or `heads`."
            )

    def fill(self, settings: Settings) -> Settings:
        """`settings`, with this bundle's values for those that are unset."""
        if settings.needs_heads and settings.heads is None:
            logger.info("Heads from the bundle %s. %s", self.name, self.source)
        return replace(
            settings,
            bundle=self.name,
            heads=settings.heads or self.heads,
            selector=settings.selector or self.selector,
            tau=self.tau if settings.tau is None else settings.tau,
        )


def shipped_bundles() -> list[Bundle]:
    return [_read(path.parent, path.parent.name) for path in sorted(SHIPPED.glob("*/bundle.json"))]


def load_bundle(name: str | Path) -> Bundle:
    """From a folder, or by the name of one that ships."""
    folder = Path(name).expanduser()
    if (folder / "bundle.json").is_file():
        return _read(folder, str(name))
    shipped = {bundle.name: bundle for bundle in shipped_bundles()}
    if str(name) not in shipped:
        raise TcrError(
            f"bundle={name} is not a folder with a bundle.json, "
            f"nor one of those that ship: {', '.join(shipped)}."
        )
    return shipped[str(name)]


def choose_bundle(settings: Settings, model: str, fine_tuned: bool) -> Bundle | None:
    """A fine-tune gets its base's bundle only when asked, and no mode falls back to `base`."""
    if settings.bundle is not None:
        return load_bundle(str(settings.bundle))
    if settings.heads is not None or settings.mode in ("base", "dola"):
        return None
    found = next((b for b in shipped_bundles() if b.model.lower() == model.lower()), None)
    if found and not fine_tuned:
        return found
    if not settings.needs_heads:
        return None
    transfer = f", borrow its base's with bundle={found.name}" if found else ""
    subject = f"this fine-tune of {model}" if fine_tuned else model or "this model"
    raise TcrError(
        f"No heads are known for {subject}. Pass heads=L:H+L:H{transfer}, or use mode=base.\n"
        f"`tcr fit {model or 'MODEL'} --out DIR` is meant to find them, but is not in this release."
    )


def _read(folder: Path, name: str) -> Bundle:
    path = folder / "bundle.json"
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']!r}, and this release reads {FORMAT}")
        if unknown := set(data) - {"format", "model", "heads", "selector", "tau", "source"}:
            raise ValueError(f"`{min(unknown)}` is not one of its fields")
        checked = Settings(selector=data.get("selector"), tau=data.get("tau"))
        model = data["model"]
        return Bundle(
            name,
            str(model["name"]),
            int(model["layers"]),
            int(model["heads"]),
            parse_heads(data["heads"]),
            checked.selector,
            checked.tau,
            str(data.get("source", "")),
        )
    except (OSError, ValueError, TypeError, KeyError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise TcrError(f"The bundle {path} can't be read: {fault}.") from None
