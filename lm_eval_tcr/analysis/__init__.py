"""Where a model goes wrong, and which of its heads are behind it."""
