"""How each baseline is trained, and the files that it comes to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.correction.bundles import files_of
from lm_eval_tcr.pipelines.baseline.settings import BaselineSettings
from lm_eval_tcr.pipelines.baseline.steps import Steps
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.fingerprint import sample_weights
from lm_eval_tcr.storage.bundles import FINGERPRINT, BundleFile
from lm_eval_tcr.training import losses
from lm_eval_tcr.training.adapters import adapted, adapter_files, attention_lora
from lm_eval_tcr.training.lofit import HeadVectors
from lm_eval_tcr.training.probe import TrainableProbe
from lm_eval_tcr.training.texts import TrainingText, add_gradients


@dataclass(frozen=True)
class Trained:
    files: dict[str, bytes]
    losses: dict[str, list[float]]  # By what was trained.
    heads: str | None = None


def lofit(prompted: PromptedModel, settings: BaselineSettings, steps: Steps) -> Trained:
    backbone = prompted.backbone
    of_tokens = partial(add_gradients, backbone, loss=partial(_token_loss, backbone))
    scales = HeadVectors(backbone, prompted.heads, scales=True, seed=settings.seed)

    def with_penalty(batch: list[TrainingText]) -> float:
        scales.add_penalty(settings.l1)
        return of_tokens(batch)

    with scales.applied():
        first = steps.run("scales", [_group([scales.values], settings.scale_rate)], with_penalty)
    offsets = HeadVectors(backbone, scales.largest(settings.heads), False, settings.seed)
    with offsets.applied():
        second = steps.run("offsets", [_group([offsets.values], settings.rate)], of_tokens)
    heads = "+".join(map(str, offsets.heads))
    return Trained(offsets.as_adapter(), {"scales": first, "offsets": second}, heads)


def exp1(prompted: PromptedModel, settings: BaselineSettings, steps: Steps) -> Trained:
    """The tuned model both writes the response and feeds the classifier."""
    fit, base = settings.fitted, prompted.backbone
    assert fit is not None
    probe = TrainableProbe(base.config.hidden_size, len(fit.bundle.heads))
    probe.standardise(fit.examples())

    def head_loss(lesson: TrainingText, states: torch.Tensor) -> torch.Tensor:
        scores = probe.of_states(states.float().cpu())
        return losses.LOSSES[fit.loss](scores, lesson.labels(scores))

    with adapted(base.model, attention_lora(base), settings.seed) as tuned:
        groups = [_group(_learning(tuned), settings.rate)]
        groups.append(_group(_learning(probe.module), probe.rate, probe.decay))
        curve = steps.run(
            "adapter", groups, partial(add_gradients, Backbone(tuned), loss=head_loss)
        )
        # The fingerprint covers the adapter, so that the bundle is refused without it.
        tensors = {"probe": probe.weights(), FINGERPRINT: sample_weights(tuned)}
        files = adapter_files(tuned)
    heads = "+".join(map(str, fit.bundle.heads))
    bundle = {
        "model": {"name": fit.bundle.model, "layers": base.layer_count, "heads": base.head_count},
        "heads": heads,
        "selector": "probe",
        "tau": fit.tau,
        "source": "Trained by tcr baseline exp1, for the model with the adapter in this folder.",
        "prompt": fit.style.to_json(),
        "trained": {"probe": {"tau": fit.tau}},
    }
    return Trained(
        files | files_of(BundleFile.model_validate(bundle), tensors), {"adapter": curve}, heads
    )


def exp3(prompted: PromptedModel, settings: BaselineSettings, steps: Steps) -> Trained:
    base = prompted.backbone
    with adapted(base.model, attention_lora(base), settings.seed) as tuned:
        backbone = Backbone(tuned)
        of_tokens = partial(add_gradients, backbone, loss=partial(_token_loss, backbone))
        curve = steps.run("adapter", [_group(_learning(tuned), settings.rate)], of_tokens)
        return Trained(adapter_files(tuned), {"adapter": curve})


RECIPES: dict[str, Callable[[PromptedModel, BaselineSettings, Steps], Trained]] = {
    recipe.__name__: recipe for recipe in (lofit, exp1, exp3)
}


def _token_loss(backbone: Backbone, lesson: TrainingText, states: torch.Tensor) -> torch.Tensor:
    """With one right token, this is the cross-entropy."""
    logits = backbone.logits(states)
    return losses.softmax(logits, lesson.labels(logits))


def _learning(module: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def _group(parameters: list[torch.Tensor], rate: float, decay: float = 0.0) -> dict[str, Any]:
    return {"params": parameters, "lr": rate, "weight_decay": decay}
