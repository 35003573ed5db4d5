"""The `host` module. The build puts the usual one beside this, for its errors."""

import importlib
import json
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# It locks its socket, which this one has no need to do.
sys.modules["fcntl"] = ModuleType("fcntl")
_usual = importlib.import_module("host")
del sys.modules["fcntl"], sys.modules["host"]


def offer(settings: dict[str, Any], ask: Callable[[str], str]) -> None:
    def stand_in(name: str, description: str) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            call = {"call": "0", "name": name, "args": args, "kwargs": kwargs}
            if len(line := f"\n{json.dumps(call)}\n") > (most := settings["max_size"]):
                raise _usual.HostError(f"the arguments of {name} are over {most} bytes; send less")
            reply = json.loads(ask(line))
            if "error" in reply:
                raise _usual._error(reply["error"], reply["message"])
            return reply["value"]

        function.__name__ = function.__qualname__ = name
        function.__doc__ = description
        return function

    host = sys.modules["host"] = ModuleType("host", _usual.__doc__)
    vars(host).update({name: stand_in(name, text) for name, text in settings["functions"].items()})
    vars(host).update(HostError=_usual.HostError, _error=_usual._error)
