"""Building HTTP responses, errors included."""

import asyncio
import errno
import json
from collections.abc import Coroutine, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from hutch._backends.remote.serialization import OverloadedError
from hutch._model import errors
from hutch._model.error_text import quote
from hutch._server.pacing import transfer_of
from hutch._server.service import Service, Stopping, UnknownSandbox

_T = TypeVar("_T")

_STATUSES: dict[type[Exception], int] = {
    OverloadedError: 429,
    Stopping: 503,
    UnknownSandbox: 404,
    errors.SandboxClosedError: 410,
    errors.FileTooLargeError: 413,
    errors.PolicyError: 422,
    errors.PathError: 422,
    errors.BackendUnavailableError: 501,
}
_BY_ERRNO = {errno.ENOENT: 404, errno.ENOSPC: 507, errno.EDQUOT: 507}
_CLIENT_LEFT = 499


def as_json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a file's name need not be UTF-8."""
    return Response(json.dumps(value), status, headers, "application/json")


async def as_json_within_budget(request: Request, value: object) -> Response:
    """For a response whose size the code controls. Hold its worker meanwhile, so that few wait."""
    transfer, response = transfer_of(request.scope), as_json(value)
    if transfer.traffic.replies.try_hold(transfer, size := len(response.body)):
        return response
    del response  # escaped, it can take six times what `value` does
    await transfer.traffic.replies.reserve(transfer, size)
    return as_json(value)


def retry_after(service: Service) -> dict[str, str]:
    return {"Retry-After": str(service.workers.retry_after)}


def refusal(error: HTTPException) -> Response:
    name = "".join(HTTPStatus(error.status_code).phrase.split())
    kind = "OverloadedError" if error.status_code in (429, 504) else name
    described = {"type": kind, "message": error.detail}
    return as_json({"error": described}, error.status_code, error.headers)


def failure(service: Service, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(error)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_LEFT)
    if isinstance(error, RequestValidationError):
        error = errors.PolicyError(_explain(error))
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    if isinstance(error, OSError):
        status = _BY_ERRNO.get(error.errno or 0, 409)
    headers = retry_after(service) if status in (429, 503) else None
    return as_json({"error": service.report(error)}, status, headers)


async def cancel_on_disconnect(request: Request, work: Coroutine[Any, Any, _T]) -> _T:
    """Cancel `work` if its client disconnects, or the queue would fill with abandoned runs."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        return await task
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()


def _explain(error: RequestValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"the body is not JSON: {first['ctx']['error']}, at character {first['loc'][1]}"
    if len(first["loc"]) < 2:
        return "the body must be a JSON object, sent with `Content-Type: application/json`"
    return f"{quote(first['loc'][1])}: {first['msg']}; /openapi.json has the schemas"
