"""`tcr horizon --model`: `search` chooses the hop counts, and `pipeline` asks the model."""
