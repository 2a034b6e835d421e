"""Writes a bundle's knockouts as adapters, in a folder that is itself a bundle for their vote."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_eval_tcr.correction.bundle_choice import choose_bundle
from lm_eval_tcr.correction.bundles import Bundle, BundleContents
from lm_eval_tcr.correction.resolve import resolve
from lm_eval_tcr.correction.rule import PAPERS_RULE, Rule
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import families
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.fingerprint import sample_weights, weights_digest
from lm_eval_tcr.runtime.gates import heads_text
from lm_eval_tcr.serving import gguf_files, limits, measuring
from lm_eval_tcr.serving.adapters import SCALES_ADAPTER, Adapter, knockout_name
from lm_eval_tcr.storage.bundles import FINGERPRINT, TRAINED_SELECTORS, BundleFile, ModelShape
from lm_eval_tcr.storage.exports import EXPORT_FILE, ExportFile, ScalesGap

logger = logging.getLogger(__name__)

_GGUF_MODEL = "model.gguf"


@dataclass(frozen=True)
class Export:
    """`rank` is the knockouts' highest. `gguf` is the model's file, if they are in GGUF too."""

    folder: Path
    model: str
    rule: Rule
    rank: int
    gguf: Path | None
    scales_gap: ScalesGap | None


def export(
    model: Any,
    tokenizer: Any,
    settings: Settings,
    out: Path,
    *,
    scales: bool = False,
    gguf: bool = False,
    gguf_base: Path | None = None,
) -> Export:
    """`out` must be an empty folder, and is filled all at once or not at all."""
    layout = Layout(model)
    if layout.is_quantised or any(weight.is_meta for weight in model.parameters()):
        raise TcrError(
            "An adapter is cut from the model's weights, and these are quantised or offloaded. "
            "Export the plain checkpoint: its adapters also serve a quantised copy."
        )
    bundle = choose_bundle(settings, layout)
    rule = _the_vote(settings, bundle)
    layout.check_heads(rule.heads)
    name = model.name_or_path
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    adapters = {knockout_name(head): Adapter.of(layout, {head: 0.0}) for head in rule.heads}
    rank, gap = max(adapter.rank for adapter in adapters.values()), None
    if scales:
        adapters[SCALES_ADAPTER], gap = _scales(layout, tokenizer, bundle)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".part", dir=out) as temporary:
        draft, architecture = Path(temporary), None
        if gguf_base:
            architecture = gguf_files.architecture_of(gguf_base)
        elif gguf:
            architecture = gguf_files.write_model(draft / _GGUF_MODEL, model, tokenizer)
            gguf_base = out / _GGUF_MODEL
        for stem, adapter in adapters.items():
            _write(draft / stem, adapter.peft_files(layout, name))
            if architecture:
                gguf_files.write_adapter(draft / f"{stem}.gguf", adapter, architecture)
        references = measuring.references(layout, tokenizer, rule.heads)
        description = ExportFile(
            weights_sha256=weights_digest(model),
            references={knockout_name(head): found for head, found in references.items()},
            scales_gap=gap,
        )
        _write(draft, {EXPORT_FILE: description.to_bytes()} | _bundle(rule, layout, name).files())
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "bundle.json"):
            path.rename(out / path.name)
    return Export(out, name, rule, rank, gguf_base, gap)


def _the_vote(settings: Settings, bundle: Bundle | None) -> Rule:
    """Says where that is not what the bundle would do in `tcr-hf`."""
    preferred = resolve(settings, bundle)
    if preferred.combine != PAPERS_RULE:
        logger.warning(
            "The bundle's own rule is not exported: %s. The export is for the paper's vote.",
            limits.why_not_the_rule(preferred.combine),
        )
    settings = settings.model_copy(update={"combine": PAPERS_RULE})
    if (selector := resolve(settings, bundle).selector) in TRAINED_SELECTORS:
        logger.warning(
            "The bundle's own selector is not exported: %s. The export has selector=ranked.",
            limits.why_not_the_selector(str(selector)),
        )
        settings = settings.model_copy(update={"selector": "ranked"})
    return resolve(settings, bundle)


def _scales(layout: Layout, tokenizer: Any, bundle: Bundle | None) -> tuple[Adapter, ScalesGap]:
    if bundle is None or bundle.scales is None:
        raise TcrError("--scales needs a bundle with learned scales, from `tcr fit --scales 100`.")
    scales, known = bundle.scale_tensor().float(), families()
    adapter = Adapter.of(layout, {head: float(scales[head]) for head in layout.heads})
    if not adapter.rank:
        raise TcrError(f"The scales of {bundle.name} are all 1. Leave --scales out.")
    trained = [known[name] for name in bundle.scales.families if name in known]
    style = bundle.prompt or PromptStyle()
    return adapter, measuring.scales_gap(
        layout, tokenizer, style, scales, trained or [known["objc"]]
    )


def _bundle(rule: Rule, layout: Layout, name: str) -> BundleContents:
    source = rule.bundle
    description = BundleFile(
        model=ModelShape(name=name, layers=layout.layer_count, heads=layout.head_count),
        heads=heads_text(rule.heads),
        selector=rule.selector,
        tau=rule.tau,
        combine=PAPERS_RULE,
        basic={family: heads_text(heads) for family, heads in rule.skipped_heads.items()},
        source=f"Exported by tcr export from {source.name if source else 'given heads'}.",
        prompt=source.prompt.to_json() if source and source.prompt else None,
    )
    return BundleContents(description, {FINGERPRINT: sample_weights(layout.model)})


def _write(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
