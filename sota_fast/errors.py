"""The error that bad input raises, and the warning of an unfinished solve."""


class InputError(ValueError):
    """An argument or a file cannot be used. The message names it and says what to change."""


class ConvergenceWarning(UserWarning):
    """A solver stopped with its error above the tolerance."""
