"""A model's heads, gates and caches, and its forward pass from a given layer. No lm-eval."""
