"""The two failures that are not bugs."""


class UsageError(Exception):
    """The config, the input or the model cannot be used. The message names the cause and the mend."""


class RowError(Exception):
    """One row cannot have a result. The job goes on."""

    def __init__(self, kind: str, message: str, retryable: bool = False) -> None:
        super().__init__(kind, message, retryable)
        self.kind = kind
        self.message = message
        self.retryable = retryable

    def __str__(self) -> str:
        return self.message


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
