"""Which bundle a model gets. No mode falls back to `base` for want of one."""

import logging

from lm_eval_tcr.correction.bundles import Bundle, load_bundle, shipped_bundles
from lm_eval_tcr.correction.settings import PLAIN_MODES, Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.fingerprint import difference, sample_weights
from lm_eval_tcr.storage.bundles import FINGERPRINT

logger = logging.getLogger(__name__)


def possible_bundles(
    settings: Settings, model: str, shape: tuple[int, int], is_fine_tune: bool = False
) -> list[Bundle]:
    """Those that only the weights could rule out. `is_fine_tune` is for `peft` and `delta`."""
    if settings.bundle is not None:
        bundle = load_bundle(str(settings.bundle))
        if bundle.shape != shape:
            raise TcrError(
                f"The bundle {bundle.name} is for {bundle.model.name}, with {bundle.model.layers} "
                f"layers of {bundle.model.heads} heads, but this model has {shape[0]} of "
                f"{shape[1]}. Give its own bundle, or `heads`."
            )
        # Only a bundle that was asked for by name can have been fitted to a fine-tune.
        if is_fine_tune and not settings.transfer and FINGERPRINT not in bundle.sha256:
            raise _misfit(bundle, model, "is a fine-tune")
        return [bundle]
    if settings.mode in PLAIN_MODES:
        return []
    if settings.heads is not None:
        if settings.needed_weights:
            raise TcrError(
                f"Giving `heads` sets the shipped bundle aside, and combine={settings.combine} "
                f"needs its {settings.needed_weights}. Add bundle=NAME, or use combine=majority."
            )
        return []
    alike = [bundle for bundle in shipped_bundles() if bundle.shape == shape]
    named = [bundle for bundle in alike if _is_named(bundle, model)]
    possible = [bundle for bundle in alike if bundle in named or FINGERPRINT in bundle.sha256]
    if is_fine_tune and not settings.transfer:
        possible = []
    if not possible and settings.needs_heads:
        raise _misfit(named[0], model, "is a fine-tune") if named else _no_heads(model)
    return possible


def choose_bundle(settings: Settings, backbone: Layout) -> Bundle | None:
    model, shape = backbone.model, (backbone.layer_count, backbone.head_count)
    name, is_given = model.name_or_path, settings.bundle is not None
    possible = possible_bundles(settings, name, shape, bool(getattr(model, "peft_config", None)))
    if not possible:
        return None
    sample, related, fault = sample_weights(model), None, ""
    for bundle in possible:
        known = FINGERPRINT in bundle.sha256
        differs = difference(bundle.tensors(FINGERPRINT), sample) if known else None
        if differs is None:
            return bundle
        if is_given or settings.transfer or _is_named(bundle, name) or differs == "adapters":
            related, fault = bundle, f"has other {differs}"
    if related and settings.transfer:
        logger.warning("The bundle %s is transferred to a model that %s.", related.name, fault)
        return related
    if is_given or settings.needs_heads:
        raise _misfit(related, name, fault) if related else _no_heads(name)
    return None


def named_bundle(settings: Settings, model: str, shape: tuple[int, int]) -> Bundle | None:
    """For a model whose weights are elsewhere, and so can't be compared with a bundle's."""
    for bundle in possible_bundles(settings, model, shape):
        if settings.bundle is not None or _is_named(bundle, model):
            return bundle
    if settings.needs_heads and settings.heads is None:
        raise _no_heads(model)
    return None


def _is_named(bundle: Bundle, model: str) -> bool:
    return bundle.model.name.lower() == model.lower()


def _misfit(bundle: Bundle, model: str, fault: str) -> TcrError:
    return TcrError(
        f"The bundle {bundle.name} is for {bundle.model.name}, and this model {fault}. "
        f"Pass transfer=true to use it all the same.\nOr fit its own with {_fit_command(model)}."
    )


def _no_heads(model: str) -> TcrError:
    return TcrError(
        f"No heads are known for {model or 'this model'}. Find them with {_fit_command(model)}.\n"
        "Or pass heads=L:H+L:H, or use mode=base."
    )


def _fit_command(model: str) -> str:
    return f"`tcr fit {model or 'MODEL'} --out DIR`, and pass bundle=DIR"
