"""The rules that benchmarks.rules compares, and their scoring by cross-validation.

A rule learns from the choices in `known`, and returns a candidate token's column for every choice.
Column 0 is the intact model's token.
"""

from collections.abc import Callable
from statistics import fmean

import torch
import torch.nn.functional as F

from benchmarks.choices import Tensors
from lm_eval_tcr.correction.rule import DEFAULT_VOTES
from lm_eval_tcr.correction.rules.majority import majority
from lm_eval_tcr.stats import paired_interval
from lm_eval_tcr.training.measures import TAUS

FOLDS = 4
Rule = Callable[[Tensors, torch.Tensor], torch.Tensor]


def _is_right(data: Tensors, columns: torch.Tensor) -> torch.Tensor:
    return data["right"].gather(1, columns.view(len(columns), -1)).view(columns.shape)


def _gain(data: Tensors, columns: torch.Tensor) -> torch.Tensor:
    """1 where a token is fixed, and -1 where one is broken."""
    before = data["right"][:, 0].view(-1, *[1] * (columns.dim() - 1))
    return _is_right(data, columns).float() - before.float()


def _asked(data: Tensors, ranks: torch.Tensor) -> torch.Tensor:
    """[choices, votes, candidates]: the scores under the heads that rank best."""
    best = ranks.topk(DEFAULT_VOTES).indices
    return data["heads"][torch.arange(len(best))[:, None], best]


def _vote(scores: torch.Tensor) -> torch.Tensor:
    return torch.tensor([majority(votes) for votes in scores.argmax(2).tolist()])


def _extrapolated(data: Tensors, scores: torch.Tensor) -> torch.Tensor:
    intact = data["scores"]
    plausible = intact.exp() >= 0.1 * intact[:, :1].exp()
    return (intact + 3 * (scores.mean(1) - intact)).masked_fill(~plausible, -torch.inf).argmax(1)


def _linear(
    data: Tensors, known: torch.Tensor, outputs: int, loss: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Scores of a linear layer on the hidden state and the entropy, trained on `known`."""
    inputs = torch.cat([data["hidden"], data["entropy"][:, None].expand(-1, 32)], 1)
    inputs = (inputs - inputs[known].mean(0)) / inputs[known].std(0)
    layer = torch.nn.Linear(inputs.shape[1], outputs)
    for weight in layer.parameters():
        torch.nn.init.zeros_(weight)
    optimizer, seen = torch.optim.AdamW(layer.parameters(), 0.002, weight_decay=1), inputs[known]
    for _ in range(100):
        optimizer.zero_grad()
        loss(layer(seen)).backward()
        optimizer.step()
    return layer(inputs).detach()


def _or_nothing(data: Tensors, known: torch.Tensor) -> torch.Tensor:
    """A selector whose first option is the intact model, trained on all that could trigger."""
    heads = data["heads"][:, : data["probe"].shape[1]].argmax(2)
    options = F.pad(heads, (1, 0))
    right = _is_right(data, options)
    known = known & right.any(1) & (data["entropy"] > TAUS[0])
    wanted = right[known]

    def loss(scores: torch.Tensor) -> torch.Tensor:
        return -scores.log_softmax(1).masked_fill(~wanted, -torch.inf).logsumexp(1).mean()

    return options.gather(1, _linear(data, known, options.shape[1], loss).argmax(1)[:, None])[:, 0]


def _by_type(data: Tensors, known: torch.Tensor) -> torch.Tensor:
    """For each slot of each task, the heads of the whole pool that fix most less they break."""
    gains, kinds = _gain(data, data["heads"].argmax(2)), data["slot"] + 1000 * data["task"]
    ranks = torch.zeros(gains.shape)
    for kind in kinds.unique():
        ranks[kinds == kind] = gains[known & (kinds == kind)].sum(0)
    return _asked(data, ranks)


def _out_of_fold(rule: Rule, data: Tensors, known: torch.Tensor) -> torch.Tensor:
    """For each choice in `known`, what the rule says once it has learned from the other folds."""
    folds = data["problem"] % FOLDS
    results = {int(n): rule(data, known & (folds != n)) for n in folds[known].unique()}
    merged = torch.zeros_like(next(iter(results.values())))
    for number, result in results.items():
        merged[folds == number] = result[folds == number]
    return merged


def _triggered(rule: Rule, detector: Rule | None = None) -> Rule:
    """`rule` wherever a signal passes a threshold, chosen by cross-validation within `known`."""
    signal = detector or (lambda data, _: data["entropy"])

    def decide(data: Tensors, known: torch.Tensor) -> torch.Tensor:
        gains = _gain(data, _out_of_fold(rule, data, known))[known]
        signals = _out_of_fold(signal, data, known)[known]
        tau = max(TAUS, key=lambda tau: (float(gains[signals > tau].sum()), tau))
        return rule(data, known) * (signal(data, known) > tau)

    return decide


def _learned(data: Tensors, known: torch.Tensor) -> torch.Tensor:
    """The odds that the intact model's token is wrong."""
    wrong = (~data["right"][known, :1]).float()
    return _linear(data, known, 1, lambda s: F.binary_cross_entropy_with_logits(s, wrong))[
        :, 0
    ].exp()


def _paper(data: Tensors, _: torch.Tensor) -> torch.Tensor:
    return _vote(_asked(data, data["probe"]))


def _gate(name: str) -> Rule:
    return lambda data, _: data[name].argmax(1)


def _oracle(data: Tensors, _: torch.Tensor) -> torch.Tensor:
    options = F.pad(data["heads"].argmax(2), (1, 0))
    return options.gather(1, _is_right(data, options).int().argmax(1)[:, None])[:, 0]


RULES: dict[str, Rule] = {
    "none": lambda data, _: torch.zeros_like(data["task"]),
    "the paper's vote": _triggered(_paper),
    "averaging": _triggered(lambda d, _: _asked(d, d["probe"]).mean(1).argmax(1)),
    "extrapolating": _triggered(lambda d, _: _extrapolated(d, _asked(d, d["probe"]))),
    "three heads off at once": _triggered(_gate("off")),
    "three heads halved": _triggered(_gate("halved")),
    "a selector that may do nothing": _triggered(_or_nothing),
    "a learned detector": _triggered(_paper, _learned),
    "a detector for slots only": _triggered(_paper, lambda d, _: d["entropy"] * (d["slot"] > 0)),
    "heads by slot, voting": _triggered(lambda d, known: _vote(_by_type(d, known))),
    "heads by slot, extrapolating": _triggered(lambda d, k: _extrapolated(d, _by_type(d, k))),
    "`rescale`": _triggered(_gate("rescaled")),
    "`rescale` at every token": _gate("rescaled"),
    "ceiling: an oracle picks one head or none": _oracle,
}


def table(tasks: dict[str, Tensors]) -> str:
    """In Markdown. Each problem is decided by a rule that learned from the other folds."""
    parts = []
    for number, task in enumerate(tasks.values()):
        heads = torch.stack([task[name] for name in task if name.startswith("head ")], 1)
        parts.append(task | {"heads": heads, "task": torch.full_like(task["problem"], number)})
    data = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    problems = (data["task"] * 10**6 + data["problem"]).unique(return_inverse=True)[1]
    task_of = torch.zeros(int(problems.max()) + 1).long().scatter(0, problems, data["task"])

    def chains(columns: torch.Tensor) -> torch.Tensor:
        wrong = problems[~_is_right(data, columns)]
        return (wrong.bincount(minlength=len(task_of)) == 0).float()

    header = ["rule", *tasks, "points gained (95% interval)", "tokens fixed", "broken"]
    rows = [header, ["---"] * len(header)]
    for name, rule in RULES.items():
        if "rescale" in name and "rescaled" not in data:
            continue
        columns = _out_of_fold(rule, data, torch.ones_like(problems, dtype=torch.bool))
        right, gains = chains(columns), _gain(data, columns)
        changes = (right - chains(torch.zeros_like(columns))).tolist()
        low, high = paired_interval(changes)
        rows.append(
            [
                name,
                *(str(int(right[task_of == number].sum())) for number in range(len(tasks))),
                f"{100 * fmean(changes):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})",
                *(str(int((gains == sign).sum())) for sign in (1, -1)),
            ]
        )
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)
