"""`tcr reproduce`: the paper's experiments on one model."""
