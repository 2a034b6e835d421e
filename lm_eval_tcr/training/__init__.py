"""Bundles: what is known about correcting one model."""
