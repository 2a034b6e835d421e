"""Records DoLa's reference outputs. Run it from the repository's root, in a separate environment:

pip install torch transformers==4.55.4
python -m tests.decoding.record_dola
"""

import json
from pathlib import Path

import torch
import transformers

from tests import tiny

RECORD = Path(__file__).with_name("dola_reference.json")
REAL_PROMPTS = ["Alan got 3 pears and 4 plums. In all he has", "The coin starts heads up. Then"]


def load(case):
    if case["model"] == tiny.SMALL_REAL_MODEL:
        return transformers.AutoModelForCausalLM.from_pretrained(case["model"]).float()
    if case["model"] == "adapter":
        return tiny.with_adapter(tiny.tiny_model("qwen2", case["layers"]))
    return tiny.tiny_model(case["model"], case["layers"])


def cases():
    draw = torch.Generator().manual_seed(0)
    prompts = [torch.randint(2, tiny.VOCABULARY, (n,), generator=draw).tolist() for n in (5, 9, 17)]
    shapes = [(name, 10, "low") for name in (*tiny.ARCHITECTURES, "adapter")]
    shapes += [("qwen2", 10, "high"), ("qwen2", 10, [1, 7]), ("llama", 4, "low")]
    shapes += [("qwen2", 42, "low"), ("llama", 42, "high")]
    for name, layers, choice in shapes:
        yield {"model": name, "layers": layers, "dola_layers": choice, "prompts": prompts}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.SMALL_REAL_MODEL)
    prompts = [tokenizer.encode(text) for text in REAL_PROMPTS]
    yield {"model": tiny.SMALL_REAL_MODEL, "layers": 30, "dola_layers": "low", "prompts": prompts}


def record(case):
    model = load(case)
    if case["model"] == "adapter":
        model = model.merge_and_unload()
    outputs = [
        model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            max_new_tokens=24,
            do_sample=False,
            dola_layers=case["dola_layers"],
            repetition_penalty=1.2,
        )[0, len(prompt) :].tolist()
        for prompt in case["prompts"]
    ]
    return case | {"outputs": outputs}


if __name__ == "__main__":
    assert transformers.__version__ == "4.55.4"
    lines = ",\n".join(json.dumps(record(case)) for case in cases())
    RECORD.write_text(f"[\n{lines}\n]\n", encoding="ascii")
