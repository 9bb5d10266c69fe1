"""Problems as OpenAI's error objects, which name the member at fault in `param`."""

from __future__ import annotations

from typing import Any

from agentserve.core.problems import Problem

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Those that programs written for OpenAI look for. Any other is our own code.
_CODES = {
    "unauthenticated": "invalid_api_key",
    "rate-limited": "rate_limit_exceeded",
    "agent-not-found": "model_not_found",
    "skill-not-found": "model_not_found",
}


def invalid(param: str, detail: str) -> Problem:
    return Problem(400, f"{param}: {detail}", code="invalid_value", param=param)


def unsupported(param: str, detail: str) -> Problem:
    return Problem(400, f"{param} is not supported: {detail}", code="unsupported_parameter", param=param)


def error_of(problem: Problem) -> dict[str, Any]:
    code = _CODES.get(problem.code, problem.code)
    usual = "server_error" if problem.status >= 500 else "invalid_request_error"
    return {
        "message": problem.detail,
        "type": _TYPES.get(problem.status, usual),
        "param": "model" if code == "model_not_found" else _param(problem),
        "code": code,
    }


def _param(problem: Problem) -> str | None:
    """`/messages/0/role` becomes `messages[0].role`. A skill's own problem may have members of any shape."""
    match problem.extensions:
        case {"param": str(param)}:
            return param
        case {"errors": [{"pointer": str(pointer)}, *_]}:
            steps = (f"[{step}]" if step.isdigit() else f".{step}" for step in pointer.split("/")[1:])
            return "".join(steps).removeprefix(".") or None
    return None
