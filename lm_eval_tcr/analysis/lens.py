"""The logit lens, and the measures of answer-writing heads (the paper's 4.1 and F.3).

It was checked once against nnsight 0.8.1, on SmolLM2-135M in float32 and one MOAS solution. Five
knockouts at six sites agreed to 4e-6. At one site, the lens agreed to 1e-6 in all 30 layers, and
Eq. 4 to 3e-5 (relative, where it exceeds 1) for all 270 heads.
"""

import random
from dataclasses import dataclass

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.runtime.residuals import Residuals
from lm_eval_tcr.storage.inspections import (
    Figure,
    HeadTokens,
    TokenStanding,
    TopToken,
    WritingMeasures,
)
from lm_eval_tcr.storage.sites import Site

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

    def head_measures(self, parts: Residuals, site: Site, rng: random.Random) -> WritingMeasures:
        """How much each head writes the site's token, by Eq. 4 and by its alternatives."""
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
        grids = {name: [layer[name].tolist() for layer in layers] for name in layers[0]}
        return WritingMeasures(**grids)

    def by_layer(self, parts: Residuals, site: Site) -> TokenStanding[list[Figure]]:
        """Of the right tokens, the model's likeliest: the best of several would rank too well."""
        final = Lens(self.prompted).logits(parts.states[-1:])[0]
        right = max(site.right, key=lambda token: float(final[token]))
        standing = _standing(self.logits(parts.states), right, site.written)
        return TokenStanding[list[Figure]](**standing)

    def decode(self, vector: torch.Tensor, right: int, predicted: int) -> HeadTokens:
        """A vector's top tokens, and where these two stand."""
        logits = self.logits(vector[None])
        top = logits[0, : len(self.prompted.vocabulary.tokenizer)].topk(TOP_TOKENS)
        tokens = [
            TopToken(
                text=self.prompted.vocabulary.text(token),
                logit=logit,
                right=token == right,
                predicted=token == predicted,
            )
            for logit, token in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]
        standing = _standing(logits, right, predicted)
        return HeadTokens(**{name: values[0] for name, values in standing.items()}, top=tokens)


def _standing(logits: torch.Tensor, right: int, predicted: int) -> dict[str, list[float]]:
    """The fields of a `TokenStanding`, with a value for each row of `logits`."""
    probabilities, standing = logits.softmax(1), {}
    for name, token in (("right", right), ("predicted", predicted)):
        standing[f"{name}_rank"] = ((logits > logits[:, token, None]).sum(1) + 1).tolist()
        standing[f"{name}_probability"] = probabilities[:, token].tolist()
    return standing
