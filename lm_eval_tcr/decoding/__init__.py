"""One decoding loop, and the parts that plug into it. No lm-eval."""
