"""Resumable stages over the analysis and training."""
