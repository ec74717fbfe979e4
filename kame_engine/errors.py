"""Failures that a user can mend."""


class KameError(Exception):
    """Its message names the cause and the remedy, and is shown without a traceback."""


class CallError(KameError):
    """A call was refused or cut short. `code` is one of the protocol's error codes, or `unreachable` or `lost`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
