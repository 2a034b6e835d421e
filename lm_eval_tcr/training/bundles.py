"""A bundle on disk: a folder whose `bundle.json` names a model, its heads and their settings."""

import hashlib
import json
import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.settings import TRAINED_SELECTORS, WITH_SCALES, Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import Head, check_heads, parse_heads

logger = logging.getLogger(__name__)

FORMAT = 1
SHIPPED = Path(__file__).parent / "shipped"
FINGERPRINT, SCALES = "fingerprint", "scales"
_FIELDS = {"format", "model", "heads", "selector", "tau", "source", "trained", "prompt", "sha256"}
_FIELDS |= {"combine", "basic", SCALES}


@dataclass(frozen=True)
class Bundle:
    name: str
    folder: Path
    model: str
    layers: int
    heads_per_layer: int
    heads: tuple[Head, ...]
    selector: str | None
    tau: float | None
    source: str
    prompt: PromptStyle | None = None
    # For each trained selector: its own `tau`, and LoRA's `backbone`.
    trained: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Of each safetensors file, by its stem.
    sha256: dict[str, str] = field(default_factory=dict)
    combine: str | None = None
    # The `tau` of `combine=rescale`, if the bundle has scales.
    scales_tau: float | None = None
    scaled_families: tuple[str, ...] = ()
    # By family, those of `heads` without which the model can't do that task at all.
    basic: dict[str, tuple[Head, ...]] = field(default_factory=dict)

    def skipped_heads(self, settings: Settings) -> dict[str, tuple[Head, ...]]:
        """By family, the heads that are never tried. Heads that the user names all are."""
        return self.basic if settings.skip_basic and settings.heads is None else {}

    def fill(self, settings: Settings) -> Settings:
        """`settings`, with this bundle's values for those that are unset.

        A setting of the knockouts' vote asks for that vote, whichever rule the bundle prefers. So
        does a user's own detector, which may ask for the selector's heads.
        """
        votes = settings.vote_settings or settings.detector not in (None, "entropy", "gold")
        combine = settings.combine or (None if votes else self.combine)
        if combine == "rescale":
            tau = self.scales_tau if settings.tau is None else settings.tau
            return replace(settings, bundle=self.name, combine=combine, tau=tau)
        if settings.needs_heads and settings.heads is None:
            logger.info("Heads from the bundle %s. %s", self.name, self.source)
        heads, selector = settings.heads or self.heads, settings.selector or self.selector
        if heads != self.heads and selector in self.trained:
            selector = settings.selector  # It scores the bundle's own heads.
        tau = self.trained.get(selector or "", {}).get("tau", self.tau)
        return replace(
            settings,
            bundle=self.name,
            combine=combine,
            heads=heads,
            selector=selector,
            tau=tau if settings.tau is None else settings.tau,
        )

    def tensors(self, stem: str) -> dict[str, torch.Tensor]:
        path = self.folder / f"{stem}.safetensors"
        data = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(data).hexdigest() != self.sha256[stem]:
            raise TcrError(
                f"The bundle {self.name} is damaged: {path.name} is missing or changed. "
                "Copy it again, or rerun its `tcr fit` command."
            )
        return safetensors.torch.load(data)


def files_of(
    fields: dict[str, Any], tensors: dict[str, dict[str, torch.Tensor]]
) -> dict[str, bytes]:
    """A bundle's files by name. `bundle.json`, which vouches for the others, comes last."""
    stored = {stem: safetensors.torch.save(own) for stem, own in tensors.items()}
    hashes = {stem: hashlib.sha256(data).hexdigest() for stem, data in stored.items()}
    text = json.dumps({"format": FORMAT} | fields | {"sha256": hashes}, indent=1) + "\n"
    files = {f"{stem}.safetensors": data for stem, data in stored.items()}
    return files | {"bundle.json": text.encode()}


def shipped_bundles() -> list[Bundle]:
    return [_read(path.parent, path.parent.name) for path in sorted(SHIPPED.glob("*/bundle.json"))]


def load_bundle(name: str | Path) -> Bundle:
    """From a folder, by the name of one that ships, or from a Hugging Face repository."""
    folder = Path(name).expanduser()
    if (folder / "bundle.json").is_file():
        return _read(folder, str(name))
    shipped = {bundle.name: bundle for bundle in shipped_bundles()}
    if str(name) in shipped:
        return shipped[str(name)]
    if (folder / "work" / "fit.json").is_file():
        raise TcrError(f"The fit in {name} has written no bundle. Rerun its `tcr fit` command.")
    remote = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name)) and not folder.exists()
    if remote and (fetched := _fetch(str(name))):
        return _read(fetched, str(name))
    raise TcrError(
        f"bundle={name} is not a folder or a reachable Hugging Face repository with a bundle.json, "
        f"nor one of those that ship: {', '.join(shipped)}."
    )


def _fetch(repository: str) -> Path | None:
    import huggingface_hub

    stems = (FINGERPRINT, SCALES, *TRAINED_SELECTORS)
    files = ["bundle.json", *(f"{stem}.safetensors" for stem in stems)]
    try:
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=files))
    except (OSError, ValueError):
        return None
    return folder if (folder / "bundle.json").is_file() else None


def _read(folder: Path, name: str) -> Bundle:
    path = folder / "bundle.json"
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']!r}, and this release reads {FORMAT}")
        if unknown := set(data) - _FIELDS:
            raise ValueError(f"`{min(unknown)}` is not one of its fields")
        checked = Settings(selector=data.get("selector"), tau=data.get("tau"))
        scales_tau = data[SCALES]["tau"] if SCALES in data else None
        rule = Settings(combine=data.get("combine"), tau=scales_tau)
        scaled = data[SCALES].get("families", []) if SCALES in data else []
        if not isinstance(scaled, list) or not all(isinstance(own, str) for own in scaled):
            raise ValueError('its scales\' `families` must be a list of names, such as ["objc"]')
        model = data["model"]
        bundle = Bundle(
            name,
            folder,
            str(model["name"]),
            int(model["layers"]),
            int(model["heads"]),
            parse_heads(data["heads"]),
            checked.selector,
            checked.tau,
            str(data.get("source", "")),
            PromptStyle(**data["prompt"]) if "prompt" in data else None,
            {kind: dict(own) for kind, own in dict(data.get("trained", {})).items()},
            dict(data.get("sha256", {})),
            rule.combine,
            rule.tau,
            tuple(scaled),
            {family: parse_heads(heads) for family, heads in dict(data.get("basic", {})).items()},
        )
        has_scales = SCALES in bundle.sha256 and rule.tau is not None
        has_scales &= rule.combine != "by-family" or bool(bundle.scaled_families)
        if (SCALES in data or rule.combine in WITH_SCALES) and not has_scales:
            raise ValueError("its scales are incomplete")
        check_heads(bundle.heads, bundle.layers, bundle.heads_per_layer)
        if any(set(bundle.heads) <= set(basic) for basic in bundle.basic.values()):
            raise ValueError("its basic heads leave no other")
        for kind, own in bundle.trained.items():
            Settings(selector=kind, tau=own["tau"])
            if kind not in bundle.sha256 or (kind == "lora" and "backbone" not in own):
                raise ValueError(f"its selector {kind} is incomplete")
    except (OSError, ValueError, TypeError, KeyError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise TcrError(f"The bundle {path} can't be read: {fault}.") from None
    return bundle
