"""The logit lens, and the measures of answer-writing heads (the paper's 4.1 and F.3)."""

import random
from dataclasses import dataclass
from typing import Any

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.sites import Site
from lm_eval_tcr.runtime.residuals import Residuals

RANDOM_TOKENS = 10
TOP_TOKENS = 10
# Eq. 4 has no lower bound, and without the final norm a ratio of probabilities can overflow.
_LARGEST_LOG_RATIO = 50.0


@dataclass(frozen=True)
class Lens:
    prompted: PromptedModel
    final_norm: bool = True

    @torch.no_grad()
    def logits(self, vectors: torch.Tensor) -> torch.Tensor:
        backbone = self.prompted.backbone
        vectors = vectors.to(backbone.device)
        if self.final_norm:
            return backbone.capped(backbone.unembed_in_float32(backbone.norm(vectors))).cpu()
        return backbone.unembed_in_float32(vectors).cpu()

    def head_measures(self, parts: Residuals, site: Site, rng: random.Random) -> dict[str, Any]:
        """Each is [layers, heads], for the written token. `random_tokens` is Eq. 4's control."""
        others = rng.sample(range(len(self.prompted.vocabulary.tokenizer)), RANDOM_TOKENS)
        tokens, bare = [site.written, *others], Lens(self.prompted, final_norm=False)
        layers = []
        for middle, heads in zip(parts.middles, parts.heads, strict=True):
            vectors = torch.cat([middle[None], middle - heads, heads])
            logs = self.logits(vectors).log_softmax(1)[:, tokens].double()
            whole, without, alone = logs.split([1, len(heads), len(heads)])
            share = -(without - whole).clamp(max=_LARGEST_LOG_RATIO).expm1()
            layers.append(
                {
                    "eq4": share[:, 0],
                    "unnormalised": (whole.exp() - without.exp())[:, 0],
                    "lens_probability": alone[:, 0].exp(),
                    "lens_logit": bare.logits(heads)[:, site.written],
                    "random_tokens": share[:, 1:].mean(1),
                }
            )
        return {name: [layer[name].tolist() for layer in layers] for name in layers[0]}

    def by_layer(self, parts: Residuals, site: Site) -> dict[str, list[float]]:
        """Of the right tokens, the model's likeliest: the best of several would rank too well."""
        final = Lens(self.prompted).logits(parts.states[-1:])[0]
        right = max(site.right, key=lambda token: float(final[token]))
        return _standing(self.logits(parts.states), right, site.written)

    def decode(self, vector: torch.Tensor, right: int, predicted: int) -> dict[str, Any]:
        """A vector's top tokens, and where these two stand."""
        logits = self.logits(vector[None])
        top = logits[0, : len(self.prompted.vocabulary.tokenizer)].topk(TOP_TOKENS)
        tokens = [
            {
                "text": self.prompted.vocabulary.text(token),
                "logit": logit,
                "right": token == right,
                "predicted": token == predicted,
            }
            for logit, token in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]
        return {"top": tokens} | {k: v[0] for k, v in _standing(logits, right, predicted).items()}


def _standing(logits: torch.Tensor, right: int, predicted: int) -> dict[str, list[float]]:
    """Ranks start at 1."""
    probabilities, standing = logits.softmax(1), {}
    for name, token in (("right", right), ("predicted", predicted)):
        standing[f"{name}_rank"] = ((logits > logits[:, token, None]).sum(1) + 1).tolist()
        standing[f"{name}_probability"] = probabilities[:, token].tolist()
    return standing
