"""The peer of the DoLa comparison. It runs under transformers 4.55.4, and speaks JSON."""

import json
import sys
import time
from typing import Any

import transformers


def main() -> None:
    if transformers.__version__ != "4.55.4":
        sys.exit(f"--dola-python has transformers {transformers.__version__}, not 4.55.4.")
    job = json.load(sys.stdin)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(job["model"])
    model.float().to(job["device"])
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job["model"])
    texts, seconds, counts = [], [], []
    for prompt, settings in job["requests"]:
        began = time.perf_counter()
        inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
        start, (stop,) = inputs.input_ids.shape[1], settings["until"]

        def stopped(tokens: Any, _: Any, start: int = start, stop: str = stop) -> bool:
            return stop in tokenizer.decode(tokens[0, start:][-8:])

        output = model.generate(
            **inputs,
            max_new_tokens=settings["max_gen_toks"],
            do_sample=False,
            dola_layers="low",
            repetition_penalty=1.2,
            stopping_criteria=[stopped],
        )
        texts.append(tokenizer.decode(output[0, start:], skip_special_tokens=True).split(stop)[0])
        seconds.append(time.perf_counter() - began)
        counts.append(output.shape[1] - start)
    print(json.dumps({"seconds": seconds, "tokens": counts, "texts": texts}))


if __name__ == "__main__":
    main()
