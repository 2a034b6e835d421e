"""The one reader of lm-eval logs, rows of responses and traces; and their pairing. No torch."""
