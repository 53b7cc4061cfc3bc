class Failure(Exception):
    """Its message is the one line that the user gets."""


class Refused(Failure):
    """The server has answered with an error."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class NoAnswer(Failure):
    """The request may have taken effect."""
