"""The `host` module. The build adds the standard one too, for its error classes."""

import importlib
import json
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# The standard module imports fcntl to lock its socket, which is not needed here.
sys.modules["fcntl"] = ModuleType("fcntl")
_standard = importlib.import_module("host")
del sys.modules["fcntl"], sys.modules["host"]


def install_host_module(settings: dict[str, Any], call_host: Callable[[str], str]) -> None:
    def make_stub(name: str, description: str) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            call = {"call": "0", "name": name, "args": args, "kwargs": kwargs}
            if len(line := f"\n{json.dumps(call)}\n") > (most := settings["max_size"]):
                raise _standard.HostError(
                    f"the arguments of {name} are over {most} bytes; send less"
                )
            reply = json.loads(call_host(line))
            if "error" in reply:
                raise _standard._error(reply["error"], reply["message"])
            return reply["value"]

        function.__name__ = function.__qualname__ = name
        function.__doc__ = description
        return function

    host = sys.modules["host"] = ModuleType("host", _standard.__doc__)
    vars(host).update({name: make_stub(name, text) for name, text in settings["functions"].items()})
    vars(host).update(HostError=_standard.HostError, _error=_standard._error)
