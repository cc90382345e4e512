"""Exceptions for invalid user input, which the commands distinguish from internal errors."""


class InputError(ValueError):
    """An argument, file or config supplied by the user is invalid."""


class InputTypeError(InputError, TypeError):
    """An argument supplied by the user has an invalid type or dtype."""
