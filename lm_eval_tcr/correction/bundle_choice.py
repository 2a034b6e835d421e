"""Which bundle a model gets. No mode falls back to `base` for want of one."""

import logging

from lm_eval_tcr.correction.bundles import Bundle, load_bundle, shipped_bundles
from lm_eval_tcr.correction.settings import PLAIN_MODES, Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.fingerprint import difference, sample_weights
from lm_eval_tcr.storage.bundles import FINGERPRINT

logger = logging.getLogger(__name__)


def possible_bundles(
    settings: Settings, model: str, shape: tuple[int, int], tuning: str | None = None
) -> list[Bundle]:
    """Those that only the weights could rule out. `tuning` is `peft`, `delta` or None."""
    if settings.bundle is not None:
        found = [load_bundle(str(settings.bundle))]
        if found[0].shape != shape:
            raise TcrError(
                f"The bundle {found[0].name} is for {found[0].model}, with {found[0].layers} "
                f"layers of {found[0].heads_per_layer} heads, but this model has {shape[0]} of "
                f"{shape[1]}. Give its own bundle, or `heads`."
            )
    elif settings.mode in PLAIN_MODES:
        return []
    elif settings.heads is not None:
        if settings.needs_scales:
            raise TcrError(
                f"Giving `heads` sets the shipped bundle aside, and combine={settings.combine} "
                "needs its scales. Add bundle=NAME, or use combine=majority."
            )
        return []
    else:
        alike = [bundle for bundle in shipped_bundles() if bundle.shape == shape]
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
