"""A model's heads, gates and KV caches, and its forward pass from a given layer. No lm-eval."""
