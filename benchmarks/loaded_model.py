"""One model in memory, which every contender of a comparison shares."""

from typing import Any

import torch
from lm_eval.api.instance import Instance
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import timed
from lm_eval_tcr.harness.model import TcrLM
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.problems.prompts import STOP, plain_prompt


class LoadedModel:
    def __init__(self, name: str, heads: str, device: str) -> None:
        self.name, self.heads = name, heads
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model.to(device)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)

    def requests(self, task: str, count: int) -> list[Instance]:
        """Those that lm-eval makes for the task, but from the validation split."""
        family, hops = parse_task(task)
        settings = {"until": list(STOP), "max_gen_toks": family.token_budget(hops)}
        return [
            Instance(
                "generate_until",
                problem.row(),
                (plain_prompt(family.demonstrations(2), problem.question), settings),
                0,
                (task, index, 1),
            )
            for index, problem in enumerate(family.problems(hops, count, "validation"))
        ]

    def ours(self, mode: str, **settings: Any) -> TcrLM:
        return TcrLM(
            self.model,
            tokenizer=self.tokenizer,
            mode=mode,
            heads=self.heads,
            selector="ranked",
            batch_size="auto",
            journal=False,
            **settings,
        )

    def ceiling(self) -> float:
        """Tokens a second, if the linear layers were all and ran at a large product's rate."""
        square = torch.randn(2048, 2048, device=self.model.device)
        rate = 2 * 2048**3 / min(timed(lambda: square @ square)[0] for _ in range(8))
        linears = [m for m in self.model.modules() if isinstance(m, torch.nn.Linear)]
        return rate / sum(2 * linear.weight.numel() for linear in linears)
