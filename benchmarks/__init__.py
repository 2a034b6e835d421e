"""Timings, kept apart from the tests. See docs/performance.md."""
