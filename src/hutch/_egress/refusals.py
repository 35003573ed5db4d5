"""The proxy's errors. The code reads these, so none may quote what a server sent."""

from hutch._model.hosts import Target


class Refusal(Exception):
    """`status` is the one for a client that speaks HTTP."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Denied(Refusal):
    def __init__(self, target: Target, reason: str) -> None:
        super().__init__(403, f"hutch denied {target}: {reason}")
        self.target = target
        self.reason = reason


class Unreachable(Refusal):
    def __init__(self, target: Target, reason: str) -> None:
        super().__init__(502, f"hutch could not reach {target}: {reason}")
