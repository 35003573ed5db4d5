"""Probing an OCI runtime. An engine lists one whether or not it is installed and can start."""

from hutch._backends.docker import endpoint, startup
from hutch._backends.docker.options import Options
from hutch._model.error_text import quote
from hutch._model.errors import BackendError, BackendUnavailableError
from hutch._model.operations import Spec
from hutch._model.policy import Policy

_working: set[tuple[endpoint.Endpoint, str | None]] = set()


async def try_runtime(options: Options, spec: Spec) -> None:
    """Start an empty sandbox, if the engine has the image already."""
    where, image = endpoint.find(options.socket), options.image_for(spec)
    key = where, options.runtime
    if key in _working or not await endpoint.has_image(where, image):
        return
    try:
        plain = options._replace(pull="never")
        await (await startup.open_sandbox(plain, Spec(Policy(), image=image))).close()
    except BackendError as error:
        raise BackendUnavailableError(
            f"the runtime {quote(options.runtime)} does not start a container ({error}); "
            "install it again, or use another"
        ) from None
    _working.add(key)
