"""The error that theory raises for a question that it cannot answer."""


class ParameterError(ValueError):
    """A parameter is outside its range, or a goal cannot be met. The message says which."""
