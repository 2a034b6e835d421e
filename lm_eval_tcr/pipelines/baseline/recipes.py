"""How each baseline is trained, and the files that it comes to.

Each is a peft adapter. Those of LoFiT and Exp3 need no bundle, and also load in `--model hf`.
"""

from dataclasses import dataclass

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.correction.bundles import BundleContents
from lm_eval_tcr.pipelines.baseline.settings import BaselineSettings
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.fingerprint import sample_weights
from lm_eval_tcr.runtime.gates import heads_text
from lm_eval_tcr.storage.bundles import FINGERPRINT, BundleFile, ModelShape, TrainedSelector
from lm_eval_tcr.training.adapters import adapted, adapter_files, attention_lora
from lm_eval_tcr.training.lofit import HeadVectors
from lm_eval_tcr.training.losses import LOSSES
from lm_eval_tcr.training.selectors import TrainableProbe
from lm_eval_tcr.training.texts import TextTrainer, TrainingText
from lm_eval_tcr.training.trainer import CheckpointFolder, ParameterGroup

Batches = list[list[TrainingText]]


@dataclass(frozen=True)
class Trained:
    files: dict[str, bytes]
    losses: dict[str, list[float]]  # By what was trained.
    heads: str | None = None


def lofit(
    prompted: PromptedModel, settings: BaselineSettings, work: CheckpointFolder, batches: Batches
) -> Trained:
    backbone, seed = prompted.backbone, settings.seed
    scales = HeadVectors(backbone, prompted.heads, scales=True, seed=seed)

    def l1_penalty() -> torch.Tensor:
        """It drives the vectors of idle heads to zero."""
        return settings.l1 * scales.values.abs().sum()

    groups = [ParameterGroup([scales.values], settings.scale_rate)]
    first = TextTrainer(backbone, groups, batches, seed, penalty=l1_penalty)
    with scales.applied():
        first.run(work, "scales", "Training the scales")

    offsets = HeadVectors(backbone, scales.largest(settings.heads), scales=False, seed=seed)
    second = TextTrainer(backbone, [ParameterGroup([offsets.values], settings.rate)], batches, seed)
    with offsets.applied():
        second.run(work, "offsets", "Training the offsets")
    losses = {"scales": first.losses, "offsets": second.losses}
    return Trained(offsets.as_adapter(), losses, heads_text(offsets.heads))


def exp1(
    prompted: PromptedModel, settings: BaselineSettings, work: CheckpointFolder, batches: Batches
) -> Trained:
    """The tuned model both writes the response and feeds the classifier.

    The classifier learns at the probe's rate. `settings.rate` is the adapter's.
    """
    fit, base = settings.fitted, prompted.backbone
    assert fit is not None
    probe = TrainableProbe(base.config.hidden_size, len(fit.bundle.heads))
    probe.standardise(fit.examples())

    def head_loss(text: TrainingText, states: torch.Tensor) -> torch.Tensor:
        scores = probe.of_states(states.float().cpu())
        return LOSSES[fit.loss](scores, text.labels(scores))

    with adapted(base.model, attention_lora(base), settings.seed) as tuned:
        groups = [
            ParameterGroup(tuned.parameters(), settings.rate),
            ParameterGroup(probe.module.parameters(), probe.rate, probe.decay),
        ]
        trainer = TextTrainer(Backbone(tuned), groups, batches, settings.seed, head_loss)
        trainer.run(work, "adapter", "Training the adapter")
        # The fingerprint covers the adapter, so that the bundle is refused without it.
        tensors = {"probe": probe.weights(), FINGERPRINT: sample_weights(tuned)}
        files = adapter_files(tuned)
    bundle = BundleFile(
        model=ModelShape(
            name=fit.bundle.model.name, layers=base.layer_count, heads=base.head_count
        ),
        heads=heads_text(fit.bundle.heads),
        selector="probe",
        tau=fit.tau,
        source="Trained by tcr baseline exp1, for the model with the adapter in this folder.",
        prompt=fit.style.to_json(),
        trained={"probe": TrainedSelector(tau=fit.tau)},
    )
    files |= BundleContents(bundle, tensors).files()
    return Trained(files, {"adapter": trainer.losses}, bundle.heads)


def exp3(
    prompted: PromptedModel, settings: BaselineSettings, work: CheckpointFolder, batches: Batches
) -> Trained:
    """An adapter learns the right tokens at the fit's errors."""
    base = prompted.backbone
    with adapted(base.model, attention_lora(base), settings.seed) as tuned:
        groups = [ParameterGroup(tuned.parameters(), settings.rate)]
        trainer = TextTrainer(Backbone(tuned), groups, batches, settings.seed)
        trainer.run(work, "adapter", "Training the adapter")
        return Trained(adapter_files(tuned), {"adapter": trainer.losses})


RECIPES = {"lofit": lofit, "exp1": exp1, "exp3": exp3}
