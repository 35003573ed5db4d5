"""A credential that sandboxed code can use, but not read."""

import re
from collections.abc import Iterable, Mapping

from hutch._model.access import as_list
from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._model.hosts import Pattern, Target, parse_pattern
from hutch._model.policy import Policy, given_fields

_MAX_VALUE_LENGTH = 8192
_MAX_SECRETS = 64


class Secret:
    """A value that hutch puts into the headers of HTTPS requests to `hosts`, and nowhere else.

    Args:
        value: Printable ASCII. Space around it, such as a file's last newline, is dropped.
        hosts: Written as for `network`. One without a port stands for any that `network` allows.
    """

    __slots__ = ("_patterns", "_value")

    def __init__(self, value: str, hosts: str | Iterable[str]) -> None:
        # No error here quotes either argument, in case they were given the wrong way round.
        if not isinstance(value, str):
            raise PolicyError(f"a secret's value must be text; got {type(value).__name__}")
        self._value = value.removeprefix("\ufeff").strip()
        if not self._value:
            raise PolicyError("a secret's value is empty; is the variable that holds it set?")
        if len(self._value) > _MAX_VALUE_LENGTH or not re.fullmatch("[ -~]+", self._value):
            raise PolicyError(
                "a secret's value goes into an HTTP header, so it must be one line of printable "
                f"ASCII, of at most {_MAX_VALUE_LENGTH} characters"
            )
        self._patterns = _parse_hosts(hosts)
        if not self._patterns:
            raise PolicyError(
                "a secret's hosts must be a list of one or more hosts, without a scheme or path, "
                "as in hosts=['api.example.com']"
            )

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(map(str, self._patterns))

    def _is_for(self, target: Target) -> bool:
        return any(
            pattern.has_host(target.host) and pattern.port in (None, target.port)
            for pattern in self._patterns
        )

    def __repr__(self) -> str:
        return f"Secret(..., hosts={list(self.hosts)})"


def parse_secrets(value: object, policy: Policy) -> tuple[Policy, dict[str, Secret]]:
    """Check `secrets=`. A policy that says nothing of the network gets their hosts as its list."""
    if not isinstance(value, Mapping):
        raise PolicyError(f"secrets must map names to hutch.Secret; got {type(value).__name__}")
    if len(value) > _MAX_SECRETS:
        raise PolicyError(f"a sandbox takes at most {_MAX_SECRETS} secrets; give fewer")
    for name, secret in value.items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise PolicyError("each key of secrets must be a variable's name, such as 'API_KEY'")
        if not isinstance(secret, Secret):
            raise PolicyError(
                f"secrets[{quote(name)}] must be hutch.Secret(value, hosts=[...]); "
                f"got {type(secret).__name__}"
            )
        if name in policy.env:
            raise PolicyError(f"{quote(name)} is in both env and secrets; take it out of env")
    if value and "network" not in given_fields(policy):
        policy = policy.replace(network=[host for each in value.values() for host in each.hosts])
    if value and policy.network in (False, "host"):
        raise PolicyError(
            f"secrets travel through hutch's proxy, and network={policy.network!r} has none; "
            "give a list of hosts, or leave network= out to allow the secrets' own"
        )
    return policy, dict(value)


def _parse_hosts(hosts: object) -> tuple[Pattern, ...]:
    try:
        return tuple(dict.fromkeys(map(parse_pattern, as_list(hosts, "hosts", "hosts"))))
    except PolicyError:
        return ()
