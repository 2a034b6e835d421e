"""How tokens are chosen: all that decides a request's text, apart from the model."""

from collections.abc import Callable
from dataclasses import dataclass

from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.decoding.step import Corrector, Detector, StepSource
from lm_eval_tcr.runtime.focus import Focus
from lm_eval_tcr.runtime.gates import Head


@dataclass(frozen=True)
class Policy:
    """With only `sampling` and `seed`, it is plain decoding."""

    sampling: Sampling
    seed: int
    detector: Detector | None = None
    corrector: Corrector | None = None
    select_heads: Callable[[StepSource], tuple[Head, ...]] = lambda _: ()
    # For a family, the first head of each gate whose KV cache will need room.
    gated_heads: Callable[[str | None], tuple[Head, ...]] = lambda _: ()
    processed_entropy: bool = False
    guided: bool = False
    dola_layers: tuple[int, ...] = ()
    focus: Focus | None = None

    @property
    def is_stateless(self) -> bool:
        parts = (self.detector, self.corrector)
        return all(part is None or getattr(part, "stateless", False) for part in parts)
