"""The error that bad input raises."""


class InputError(ValueError):
    """An argument or a file cannot be used. The message names it and says what to change."""
