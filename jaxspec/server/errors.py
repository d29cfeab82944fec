"""Errors in the form in which OpenAI's API reports them."""

from typing import Any

import pydantic

from jaxspec.errors import EngineError, listed_problems


class ApiError(Exception):
    """A failure to report to the client, with its HTTP status and the parameter at fault, if any."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def as_api_error(error: ApiError | ValueError) -> ApiError:
    """Convert what the library raises. Only an `EngineError` is not the request's own fault."""
    if isinstance(error, ApiError):
        return error
    if not isinstance(error, pydantic.ValidationError):
        return ApiError(503 if isinstance(error, EngineError) else 400, str(error))
    problems = error.errors(include_url=False, include_input=False)
    texts = []
    for problem in problems:
        place = ".".join(map(str, problem["loc"])) or "The body"
        is_unknown = problem["type"] == "extra_forbidden"
        texts.append(
            f"{place} is not supported, so leave it out"
            if is_unknown
            else f"{place}: {problem['msg']}"
        )
    param = next(map(str, problems[0]["loc"]), None)
    return ApiError(400, listed_problems(texts) + ".", param)
