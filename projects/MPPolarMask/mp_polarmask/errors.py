"""Exception types that are shown to users."""


class UserError(ValueError):
    """An invalid input file or setting. The commands print it without a traceback."""


class NonFiniteError(UserError):
    """The network's output has NaN or infinite values, which would decode to no detections."""


class ResultError(UserError):
    """A function wrote its outputs, but an input was unreadable or a verification failed.

    Attributes:
        result: what the function would have returned.
    """

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result
