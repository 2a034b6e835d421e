"""Which bundle a model gets. No mode falls back to `base` for want of one."""

import logging

from lm_eval_tcr.decoding.rescaling import Rescale
from lm_eval_tcr.decoding.selectors import Scorer
from lm_eval_tcr.decoding.settings import TRAINED_SELECTORS, WITH_SCALES, Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import families
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.fingerprint import difference, sample_weights
from lm_eval_tcr.runtime.gates import rescaling
from lm_eval_tcr.training.bundles import FINGERPRINT, SCALES, Bundle, load_bundle, shipped_bundles
from lm_eval_tcr.training.probe import Probe

logger = logging.getLogger(__name__)


def possible_bundles(
    settings: Settings, model: str, shape: tuple[int, int], tuning: str | None = None
) -> list[Bundle]:
    """Those that only the weights could rule out. `tuning` is `peft`, `delta` or None."""
    if settings.bundle is not None:
        found = [load_bundle(str(settings.bundle))]
        if _shape(found[0]) != shape:
            raise TcrError(
                f"The bundle {found[0].name} is for {found[0].model}, with {found[0].layers} "
                f"layers of {found[0].heads_per_layer} heads, but this model has {shape[0]} of "
                f"{shape[1]}. Give its own bundle, or `heads`."
            )
    elif settings.mode in ("base", "dola"):
        return []
    elif settings.heads is not None:
        if settings.combine in WITH_SCALES:
            raise TcrError(
                f"Giving `heads` sets the shipped bundle aside, and combine={settings.combine} "
                "needs its scales. Add bundle=NAME, or use combine=majority."
            )
        return []
    else:
        alike = [bundle for bundle in shipped_bundles() if _shape(bundle) == shape]
        found = [b for b in alike if _is_named(b, model) or FINGERPRINT in b.sha256]
    if tuning and not settings.transfer:
        # Only a bundle that was asked for by name can have been fitted to a fine-tune.
        kept = [b for b in found if settings.bundle is not None and FINGERPRINT in b.sha256]
        named = [b for b in found if settings.bundle is not None or _is_named(b, model)]
        return kept or _none(settings, model, named, "is a fine-tune")
    return found or _none(settings, model)


def choose_bundle(settings: Settings, backbone: Backbone) -> Bundle | None:
    model, shape = backbone.model, (backbone.layer_count, backbone.head_count)
    name, tuning = model.name_or_path, "peft" if getattr(model, "peft_config", None) else None
    possible = possible_bundles(settings, name, shape, tuning)
    if not possible:
        return None
    sample, related, fault = sample_weights(model), [], None
    for bundle in possible:
        known = FINGERPRINT in bundle.sha256
        differs = difference(bundle.tensors(FINGERPRINT), sample) if known else None
        if differs is None:
            return bundle
        if (
            settings.bundle is not None
            or _is_named(bundle, name)
            or differs == "adapters"
            or settings.transfer
        ):
            related, fault = [bundle], f"has other {differs}"
    if related and settings.transfer:
        logger.warning("The bundle %s is transferred to a model that %s.", related[0].name, fault)
        return related[0]
    _none(settings, name, related, fault)
    return None


def load_scorer(settings: Settings, bundle: Bundle | None, backbone: Backbone) -> Scorer | None:
    """The trained selector that `settings`, once filled from the bundle, ask for."""
    kind = settings.selector
    if kind not in TRAINED_SELECTORS or (not settings.needs_heads and settings.corrector is None):
        return None
    if bundle is None or kind not in bundle.trained or settings.heads != bundle.heads:
        raise TcrError(
            f"selector={kind} needs a bundle from `tcr fit --selector {kind}`, and that bundle's "
            "own heads. Without one, use selector=ranked or random."
        )
    weights, digest = bundle.tensors(kind), bundle.sha256[kind]
    if kind == "probe":
        if weights["weight"].shape != (len(bundle.heads), backbone.config.hidden_size):
            raise TcrError(f"The probe of the bundle {bundle.name} is for other heads or widths.")
        probe = Probe(backbone.config.hidden_size, len(bundle.heads), digest)
        probe.load(weights)
        return probe
    from lm_eval_tcr.training.lora import CachedLoraSelector, LoraSelector

    selector = LoraSelector(bundle.trained[kind]["backbone"], len(bundle.heads), backbone.device)
    selector.load(weights)
    return CachedLoraSelector(selector, digest)


def load_rescale(settings: Settings, bundle: Bundle | None, tau: float | None) -> Rescale | None:
    """If `settings`, once filled from the bundle, use its scales. `tau` is the user's own."""
    if settings.combine not in WITH_SCALES or settings.mode in ("base", "dola"):
        return None
    if bundle is None or bundle.scales_tau is None:
        raise TcrError(
            f"combine={settings.combine} needs a bundle with scales, and this model has none. "
            "Train them with `tcr fit MODEL --out DIR --scales 100`, or use combine=majority."
        )
    scales = bundle.tensors(SCALES).get(SCALES)
    if scales is None or scales.shape != _shape(bundle) or not scales.isfinite().all():
        raise TcrError(f"The scales of the bundle {bundle.name} are not one number for each head.")
    if settings.combine == "by-family":
        _check_families(bundle)
    tau = bundle.scales_tau if tau is None else tau
    return Rescale(rescaling(scales), float(tau), bundle.scaled_families)


def _check_families(bundle: Bundle) -> None:
    if not bundle.scaled_families:
        raise TcrError(
            f"The bundle {bundle.name} names no families for its scales, so combine=by-family "
            "would never use them. Use combine=rescale or majority."
        )
    if unknown := set(bundle.scaled_families) - set(families()):
        logger.warning(
            "The bundle %s has scales for %s, which is not a family here.",
            bundle.name,
            min(unknown),
        )


def _shape(bundle: Bundle) -> tuple[int, int]:
    return bundle.layers, bundle.heads_per_layer


def _is_named(bundle: Bundle, model: str) -> bool:
    return bundle.model.lower() == model.lower()


def _none(
    settings: Settings, model: str, related: list[Bundle] | None = None, fault: str | None = None
) -> list[Bundle]:
    """No bundle, if the settings can do without."""
    if settings.bundle is None and not settings.needs_heads:
        return []
    fit = f"`tcr fit {model or 'MODEL'} --out DIR`, and pass bundle=DIR"
    if related:
        raise TcrError(
            f"The bundle {related[0].name} is for {related[0].model}, and this model {fault}. "
            f"Pass transfer=true to use it all the same.\nOr fit its own with {fit}."
        )
    raise TcrError(
        f"No heads are known for {model or 'this model'}. Find them with {fit}.\n"
        "Or pass heads=L:H+L:H, or use mode=base."
    )
