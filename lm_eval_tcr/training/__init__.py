"""One training loop (trainer.py), and what it trains: selectors, scales and the baselines."""
