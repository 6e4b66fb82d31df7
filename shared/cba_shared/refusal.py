"""How an agent turns a request down."""


class Refusal(Exception):
    """Ends a request in which nothing was done."""

    def __init__(
        self, status: int, cause: str, headers: dict[str, str] | None = None, *, code: str | None = None
    ) -> None:
        super().__init__(cause)
        self.status = status
        self.headers = headers
        self.code = code


def unauthorized(cause: str, *, code: str | None = None) -> Refusal:
    return Refusal(401, cause, {"WWW-Authenticate": "Bearer"}, code=code)
