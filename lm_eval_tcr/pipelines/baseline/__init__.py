"""`tcr baseline`: the paper's trained baselines."""
