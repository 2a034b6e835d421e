"""A bundle: a folder whose `bundle.json` names a model, its heads and their settings."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import Head, check_heads, parse_heads
from lm_eval_tcr.storage.bundles import (
    FINGERPRINT,
    SCALES,
    TRAINED_SELECTORS,
    BundleFile,
    TrainedSelector,
)

SHIPPED = Path(__file__).parent / "shipped"


@dataclass(frozen=True)
class Bundle:
    """A `BundleFile` that has been checked, with its heads parsed and its weights at hand."""

    name: str
    folder: Path
    model: str
    layers: int
    heads_per_layer: int
    heads: tuple[Head, ...]
    selector: str | None
    tau: float | None
    source: str
    prompt: PromptStyle | None
    trained: dict[str, TrainedSelector]
    sha256: dict[str, str]
    combine: str | None
    # None if the bundle has no scales.
    scales_tau: float | None
    scaled_families: tuple[str, ...]
    basic: dict[str, tuple[Head, ...]]

    @property
    def shape(self) -> tuple[int, int]:
        return self.layers, self.heads_per_layer

    def scales(self) -> torch.Tensor:
        scales = self.tensors(SCALES).get(SCALES)
        if scales is None or scales.shape != self.shape or not scales.isfinite().all():
            raise TcrError(
                f"The scales of the bundle {self.name} are not one number for each head."
            )
        return scales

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
    description: BundleFile, tensors: dict[str, dict[str, torch.Tensor]]
) -> dict[str, bytes]:
    """A bundle's files by name. `bundle.json`, which vouches for the others, comes last."""
    stored = {stem: safetensors.torch.save(weights) for stem, weights in tensors.items()}
    hashes = {stem: hashlib.sha256(data).hexdigest() for stem, data in stored.items()}
    files = {f"{stem}.safetensors": data for stem, data in stored.items()}
    complete = description.model_copy(update={"sha256": hashes})
    return files | {"bundle.json": complete.to_bytes(indent=1)}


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
    file = BundleFile.read(path)
    try:
        bundle = Bundle(
            name=name,
            folder=folder,
            model=file.model.name,
            layers=file.model.layers,
            heads_per_layer=file.model.heads,
            heads=parse_heads(file.heads),
            selector=file.selector,
            tau=file.tau,
            source=str(file.source),
            prompt=None if file.prompt is None else PromptStyle(**file.prompt),
            trained={str(kind): selector for kind, selector in file.trained.items()},
            sha256=file.sha256,
            combine=file.combine,
            scales_tau=file.scales.tau if file.scales else None,
            scaled_families=tuple(file.scales.families) if file.scales else (),
            basic={family: parse_heads(heads) for family, heads in file.basic.items()},
        )
        _check(bundle)
    except (ValueError, TypeError) as error:
        raise TcrError(f"{path} can't be read: {str(error).rstrip('.')}.") from None
    return bundle


def _check(bundle: Bundle) -> None:
    check_heads(bundle.heads, *bundle.shape)
    needs_scales = Settings(combine=bundle.combine).needs_scales or bundle.scales_tau is not None
    if needs_scales and (bundle.scales_tau is None or SCALES not in bundle.sha256):
        raise ValueError("its scales are incomplete")
    for kind, selector in bundle.trained.items():
        if kind not in bundle.sha256 or (kind == "lora" and not selector.backbone):
            raise ValueError(f"its selector {kind} is incomplete")
    if any(set(bundle.heads) <= set(basic) for basic in bundle.basic.values()):
        raise ValueError("its basic heads leave no other")
