class Conflict(Exception):
    """The request is well formed, but the present state does not allow it. The message is for the user."""

    def __init__(self, message: str, *, code: str) -> None:
        super().__init__(message)
        self.code = code
