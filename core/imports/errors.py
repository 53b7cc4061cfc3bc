class Unreadable(Exception):
    """The file as a whole cannot be imported. The message is for the user."""


class BadValue(ValueError):
    """One cell cannot be read."""


class Ambiguous(BadValue):
    """The value has two readings. `question` names the option that decides."""

    def __init__(self, message: str, question: str) -> None:
        super().__init__(message)
        self.question = question
