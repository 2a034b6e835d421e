"""A model whose logits are scripted, for tests that need it to follow a template."""

import pytest
import torch

from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.runner import Runner


@pytest.fixture
def script(monkeypatch, tokenizer):
    """Call it with the text of the intact model and of every gated one, after building a model.

    Once the gated text has replaced a token, the intact model follows that text.
    """

    def install(intact, gated=None, prompt_end="Answer:\n"):
        def next_token(tokens, text):
            written = tokenizer.decode(tokens).rpartition(prompt_end)[2]
            if not text.startswith(written) and (gated or "").startswith(written):
                text = gated
            scripted = tokenizer.encode(text, add_special_tokens=False)
            done = len(tokenizer.encode(written, add_special_tokens=False))
            if text.startswith(written):
                while not tokenizer.decode(scripted[:done]).startswith(written):
                    done += 1
                while done and tokenizer.decode(scripted[: done - 1]).startswith(written):
                    done -= 1
            return scripted[done] if done < len(scripted) else tokenizer.eos_token_id

        def read(_, queries, taps=()):
            return torch.tensor(
                [
                    [[next_token(query.context.tokens[: p + 1], gated if query.gate else intact)]]
                    for query in queries
                    for p in query.positions
                ]
            )

        def logits(backbone, hidden):
            return 20.0 * torch.nn.functional.one_hot(hidden[:, 0], backbone.config.vocab_size)

        monkeypatch.setattr(Runner, "read", read)
        monkeypatch.setattr(Backbone, "logits", logits)

    return install
