"""The error with which a request fails, over HTTP or gRPC."""


class RequestError(Exception):
    """`message` names the cause and the remedy. `status` is the HTTP status, which gRPC maps to its own."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s


def internal_error() -> RequestError:
    return RequestError(500, "The router failed on this request. Its log has the details.", code="internal")
