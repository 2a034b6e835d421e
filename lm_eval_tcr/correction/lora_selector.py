"""The paper's selector: a small language model with LoRA and a classification head (G.2)."""

from collections.abc import Iterable
from functools import cache
from itertools import accumulate
from typing import Any

import peft
import torch
import transformers

from lm_eval_tcr.decoding.step import StepSource
from lm_eval_tcr.errors import TcrError, first_line
from lm_eval_tcr.runtime.architecture import check_architecture
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.caches import Context, Span
from lm_eval_tcr.runtime.fingerprint import difference, sample_weights

# The paper's Listing 2.
LORA: dict[str, Any] = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "bias": "none"}
_BACKBONE = "backbone/"
# Of a prompt that holds no task's question, the selector reads this many last characters.
_PROMPT_END = 2000


class LoraSelector:
    """Reads the question and the response so far, without the demonstrations.

    Each of the model's tokens is cut on its own by the selector's tokenizer. So a longer response
    only adds tokens: one pass trains on all its sites, and a cache stays valid.
    """

    def __init__(self, backbone: str, heads: int, device: torch.device, seed: int = 0) -> None:
        self.name, self.device = backbone, device
        config = peft.LoraConfig(
            **LORA,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            task_type="SEQ_CLS",
            modules_to_save=["score"],
        )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            model, self.tokenizer = _load(backbone, heads)
            self.layout = Backbone(model)
            self.layout.require_fast_engine("A LoRA selector", "Give another --backbone.")
            self._fingerprint = sample_weights(model.base_model)
            self.module: Any = peft.get_peft_model(model, config).to(device).eval()
        self.layout.device = device
        self._cut = cache(lambda piece: self.tokenizer.encode(piece, add_special_tokens=False))

    def tokens(self, question: str, pieces: Iterable[str]) -> tuple[list[int], list[int]]:
        """The tokens, and how many of them come before each piece and after the last."""
        parts = [self.tokenizer.encode(question + "\n"), *map(self._cut, pieces)]
        ends = list(accumulate(map(len, parts)))
        if ends[-1] > (limit := self.layout.config.max_position_embeddings):
            raise TcrError(
                f"The selector {self.name} reads at most {limit} tokens, and this question and "
                "response are longer. Use fewer hops, or selector=probe."
            )
        return [token for part in parts for token in part], ends

    def read_afresh(self, tokens: list[int], positions: list[int]) -> torch.Tensor:
        """The classifier's own pooling looks for padding, and gives one position only."""
        classifier = self.module.get_base_model()
        inputs = torch.tensor([tokens], device=self.device)
        hidden = classifier.base_model(input_ids=inputs, use_cache=False).last_hidden_state
        return classifier.score(hidden[0, positions])

    def weights(self) -> dict[str, torch.Tensor]:
        adapter = peft.get_peft_model_state_dict(self.module, save_embedding_layers=False)
        adapter |= {_BACKBONE + name: sample for name, sample in self._fingerprint.items()}
        return {name: tensor.detach().cpu().clone() for name, tensor in adapter.items()}

    def load(self, weights: dict[str, torch.Tensor]) -> None:
        stored = {n.removeprefix(_BACKBONE): t for n, t in weights.items() if _BACKBONE in n}
        if difference(stored, self._fingerprint) or set(weights) != set(self.weights()):
            raise TcrError(f"The LoRA selector was trained on other weights than {self.name} has.")
        adapter = {name: tensor for name, tensor in weights.items() if _BACKBONE not in name}
        peft.set_peft_model_state_dict(self.module, adapter)


class CachedLoraSelector:
    """Reads only what a response has gained since its last trigger."""

    def __init__(self, selector: LoraSelector) -> None:
        self._selector = selector
        self._score = selector.module.get_base_model().score
        tokens, _ = selector.tokens("One, two, three,", [" and", " then", " 4"])
        context = Context(tokens, len(tokens))
        self._read(context, tokens[:-2])
        with torch.no_grad():
            expected = selector.read_afresh(tokens, [len(tokens) - 1])[0]
        if not torch.allclose(self._read(context, tokens), expected, rtol=1e-2, atol=1e-2):
            raise TcrError(f"The selector {selector.name} can't be read through a cache.")

    def scores(self, step: StepSource) -> list[float]:
        row = step.row
        question = row.request.question or row.request.prompt[-_PROMPT_END:]
        pieces = (state.piece for state in row.states[1 : step.position + 1])
        tokens, _ = self._selector.tokens(question, pieces)
        kept = row.states[0].memo
        if self not in kept or kept[self].trunk.capacity < len(tokens):
            kept[self] = Context(tokens, max(2 * len(tokens), row.request.max_new_tokens))
        return self._read(kept[self], tokens).tolist()

    @torch.no_grad()
    def _read(self, context: Context, tokens: list[int]) -> torch.Tensor:
        context.rewrite(tokens)
        cache, last = context.trunk, len(tokens) - 1
        span = Span(context, None, cache, 0, min(cache.length, last), last + 1, [last])
        hidden = self._selector.layout.run([span], frozenset())[0, -1]
        cache.length = span.stop
        return self._score(hidden)


def _load(name: str, heads: int) -> tuple[Any, Any]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would warn that the head is untrained.
    try:
        check_architecture(transformers.AutoConfig.from_pretrained(name))
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=heads, dtype=torch.float32
        )
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = first_line(error)
        raise TcrError(f"The selector's backbone {name} can't be loaded: {cause}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
