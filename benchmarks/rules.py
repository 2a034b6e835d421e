"""Compares rules of correction on validation problems. See docs/results.md.

    python -m benchmarks.rules --out DIR

Gold solutions stand in for guided decoding. Each pass is kept in DIR, so a run resumes, and rules
can be changed and scored again at no cost.

A chain counts as right only if every token is, which is stricter than `chain_correct`. The
comparison favours `rescale`: the shipped scales saw 99 training problems a family, and the other
learned rules see 24 a task. Heads by slot, and the oracle, choose among the bundle's eight heads
and four more for each task, which the gradient of the loss on all tokens finds.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import rules_tried
from benchmarks.choices import Choices, Tensors
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.correction.bundles import Bundle, load_bundle
from lm_eval_tcr.correction.probe import Probe
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.runtime.gates import Gate, Head, rescaling
from lm_eval_tcr.storage.bundles import SCALES
from lm_eval_tcr.training.scales import ScaleTrainer

TASKS = ("objc_6", "parity_nl_2")
EXTRA_HEADS, GRADIENT_PROBLEMS, TOGETHER = 4, 6, 3


def stored(path: Path, compute: Callable[[], Tensors]) -> Tensors:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(compute(), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return safetensors.torch.load_file(path)


def gradient(prompted: PromptedModel, task: str) -> Tensors:
    """Of the loss on all tokens, so that it counts those a head would break too."""
    family, hops = parse_task(task)
    trainer = ScaleTrainer(prompted, [])
    trainer.backward(family.problems(hops, GRADIENT_PROBLEMS, "train"))
    assert trainer.scales.grad is not None
    return {"gradient": trainer.scales.grad}


def gates_of(bundle: Bundle, slopes: torch.Tensor) -> dict[str, Gate]:
    ranked = slopes.flatten().argsort(descending=True).tolist()
    best = [Head(*divmod(index, bundle.model.heads)) for index in ranked]
    extra = [head for head in best if head not in bundle.heads][:EXTRA_HEADS]
    gates = {f"head {n}": Gate(head) for n, head in enumerate([*bundle.heads, *extra])}
    gates |= {"off": Gate(best[:TOGETHER]), "halved": Gate(best[:TOGETHER], 0.5)}
    if bundle.scales_tau is not None:
        gates["rescaled"] = rescaling(bundle.scale_tensor())
    return gates


def read_task(
    prompted: Callable[[], PromptedModel], bundle: Bundle, task: str, count: int, out: Path
) -> Tensors:
    slopes = stored(out / task / "gradient.safetensors", lambda: gradient(prompted(), task))
    gates, (family, hops) = gates_of(bundle, slopes["gradient"]), parse_task(task)
    problems = family.problems(hops, count, "validation", seed=1)
    choices = cache(lambda: Choices(prompted(), problems, list(gates.values())))
    folder = out / task / str(count)
    data = stored(folder / "intact.safetensors", lambda: choices().intact())

    def gated(gate: Gate) -> Tensors:
        return {"scores": choices().gated(gate)}

    for name, gate in gates.items():
        stem = bundle.sha256[SCALES] if name == "rescaled" else f"{gate}x{gate.scale}"
        path = folder / f"{stem.replace(':', '.')}.safetensors"
        data[name] = stored(path, partial(gated, gate))["scores"]
    probe = Probe(data["hidden"].shape[1], len(bundle.heads))
    probe.load(bundle.tensors("probe"))
    return data | {"probe": probe.of_states(data["hidden"]).detach()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", default="smollm2-360m", help="one with a probe")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--problems", type=int, default=32, help="of each task")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    bundle = load_bundle(options.bundle)

    @cache
    def prompted() -> PromptedModel:
        model = AutoModelForCausalLM.from_pretrained(bundle.model.name, dtype=torch.float32)
        return PromptedModel(model, AutoTokenizer.from_pretrained(bundle.model.name), bundle.prompt)

    out = options.out / digest(bundle.model.name, bundle.prompt)[:12]
    data = {t: read_task(prompted, bundle, t, options.problems, out) for t in options.tasks}
    print(rules_tried.table(data))


if __name__ == "__main__":
    main()
