"""A bundle: a folder whose `bundle.json` names a model, its heads and their settings."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import Field, PlainValidator, ValidationError, model_validator

from lm_eval_tcr.correction.settings import ParsedHeads, Settings
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError, first_fault
from lm_eval_tcr.runtime.focus import TABLE_SHAPE, Focus
from lm_eval_tcr.runtime.gates import check_heads
from lm_eval_tcr.storage.bundles import (
    ABSTAINING,
    FINGERPRINT,
    FOCUS,
    SCALES,
    TRAINED_SELECTORS,
    BundleFile,
)

SHIPPED = Path(__file__).parent / "shipped"
_LEARNED = {
    SCALES: "its scales are",
    FOCUS: "its focus is",
    ABSTAINING: "its abstaining selector is",
}


def _prompt_style(fields: Any) -> PromptStyle | None:
    try:
        return None if fields is None else PromptStyle(**fields)
    except TypeError as error:
        raise ValueError(f"its `prompt` is not a prompt style ({error})") from None


class Bundle(BundleFile):
    """A `BundleFile` that has been checked, with its heads parsed and its weights at hand."""

    name: str
    folder: Path
    heads: ParsedHeads
    basic: dict[str, ParsedHeads] = Field(default_factory=dict)
    prompt: Annotated[PromptStyle | None, PlainValidator(_prompt_style)] = None

    @model_validator(mode="after")
    def _is_complete(self) -> "Bundle":
        check_heads(self.heads, *self.shape)
        preferred = self.combine, self.focus and self.focus.otherwise
        needed = {Settings(combine=combine).needed_weights for combine in preferred}
        for stem, fault in _LEARNED.items():
            if (stem in needed or self.has(stem)) and not (self.has(stem) and stem in self.sha256):
                raise ValueError(f"{fault} incomplete")
        for kind, selector in self.trained.items():
            if kind not in self.sha256 or (kind == "lora" and not selector.backbone):
                raise ValueError(f"its selector {kind} is incomplete")
        if any(set(self.heads) <= set(basic) for basic in self.basic.values()):
            raise ValueError("its basic heads leave no other")
        return self

    @property
    def shape(self) -> tuple[int, int]:
        return self.model.layers, self.model.heads

    @property
    def scales_tau(self) -> float | None:
        return self.scales.tau if self.scales else None

    def has(self, weights: str) -> bool:
        return getattr(self, weights) is not None

    def focus_tensors(self) -> Focus:
        tensors = self.tensors(FOCUS)
        shapes = {"biases": (*self.shape, *TABLE_SHAPE), "scales": self.shape}
        if {name: tensor.shape for name, tensor in tensors.items()} != shapes or not all(
            tensor.isfinite().all() for tensor in tensors.values()
        ):
            raise TcrError(
                f"The focus of the bundle {self.name} is not a table of biases and a scale for "
                "each head."
            )
        return Focus(tensors["biases"].float(), tensors["scales"].float())

    def scale_tensor(self) -> torch.Tensor:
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


@dataclass(frozen=True)
class BundleContents:
    """A bundle in memory. `tensors` has each safetensors file's, by the file's stem."""

    description: BundleFile
    tensors: dict[str, dict[str, torch.Tensor]]

    @classmethod
    def of(cls, bundle: Bundle) -> "BundleContents":
        description = BundleFile.read(bundle.folder / "bundle.json")
        return cls(description, {stem: bundle.tensors(stem) for stem in bundle.sha256})

    def changed(self, **fields: Any) -> "BundleContents":
        return BundleContents(self.description.model_copy(update=fields), self.tensors)

    def files(self) -> dict[str, bytes]:
        """By name. `bundle.json`, which vouches for the others, comes last."""
        stored = {stem: safetensors.torch.save(weights) for stem, weights in self.tensors.items()}
        hashes = {stem: hashlib.sha256(data).hexdigest() for stem, data in stored.items()}
        files = {f"{stem}.safetensors": data for stem, data in stored.items()}
        return files | {"bundle.json": self.changed(sha256=hashes).description.to_bytes(indent=1)}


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

    stems = (FINGERPRINT, *_LEARNED, *TRAINED_SELECTORS)
    files = ["bundle.json", *(f"{stem}.safetensors" for stem in stems)]
    try:
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=files))
    except (OSError, ValueError):
        return None
    return folder if (folder / "bundle.json").is_file() else None


def _read(folder: Path, name: str) -> Bundle:
    path = folder / "bundle.json"
    fields = dict(BundleFile.read(path))
    try:
        return Bundle(name=name, folder=folder, **fields)
    except ValidationError as error:
        raise TcrError(f"{path} can't be read: {first_fault(error)}.") from None
