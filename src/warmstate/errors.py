"""These errors' messages are meant for the user: each is one line that names the cause."""

MAX_MESSAGE_CHARS = 1000


class WarmstateError(Exception):
    """Every error that warmstate raises on purpose is one of these."""


class ModelError(WarmstateError):
    """The model cannot be found, read or run."""


class StorageError(WarmstateError):
    """The cache folder cannot be used."""


class RequestError(WarmstateError, ValueError):
    """The request is at fault. `param` names the field, where one is to blame."""

    code: str | None = None

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(_shortened(message))
        self.code = code or self.code
        self.param = param and _shortened(param)


class ContextLengthError(RequestError):
    """The prompt does not fit the context."""

    code = "context_length_exceeded"


class NotFoundError(RequestError):
    """The model or the stored response that was named is not here."""


class SlowBodyError(RequestError):
    """The request's body did not arrive in time."""

    code = "request_timeout"


class TooLargeError(RequestError):
    """The request's body is over the size limit."""

    code = "request_too_large"


class OverloadedError(WarmstateError):
    """The queue is full."""


class EngineError(WarmstateError):
    """The engine could not finish a valid request."""


def _shortened(text: str) -> str:
    """Keeps the two ends of a long message, which say what is wrong. Its middle quotes the request."""
    half = MAX_MESSAGE_CHARS // 2
    return text if len(text) <= MAX_MESSAGE_CHARS else f"{text[:half]}...{text[-half:]}"


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, to give as the cause in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
