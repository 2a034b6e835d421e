"""Which correction a run gets, and its parts: rules, bundles, detectors and selectors."""
