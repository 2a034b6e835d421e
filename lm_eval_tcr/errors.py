"""The one exception that means "the input is at fault"."""


class TcrError(ValueError):
    """A user's mistake. The message names the cause and the fix; commands show no traceback."""
