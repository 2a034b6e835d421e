"""Reasoning-hop tasks and Test-time Correction of Reasoning for lm-evaluation-harness."""
