"""Failures as a client sees them: a status, and a body in OpenAI's shape."""

import json
from collections.abc import Mapping

from fastapi import Response

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_MESSAGE_CHARS = 1000  # a message may quote the request


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_MESSAGE_CHARS])
        self.status, self.param, self.code, self.headers = status, param and param[:_MESSAGE_CHARS], code, headers

    def body(self) -> dict[str, object]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, self.headers, "application/json")
