"""`tcr fit`: from a model to a bundle."""
