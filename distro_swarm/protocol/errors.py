"""The two kinds of failure that are not bugs."""


class UserError(Exception):
    """Something the user can put right. Commands print it, with no traceback, and exit non-zero."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


class FormatError(ValueError):
    """Bytes from the network or the disk that are malformed, over a limit or wrongly signed."""


class VersionError(FormatError):
    """Well-formed bytes in a format version that this release does not read."""

    def __init__(self, what: str, found: object, supported: int) -> None:
        super().__init__(
            f"{what} has format version {found!r:.20}, and this release reads version {supported}"
        )


class TooOld(VersionError):
    """The run needs a later release, which the message names."""

    def __init__(self, message: str) -> None:
        FormatError.__init__(self, message)
