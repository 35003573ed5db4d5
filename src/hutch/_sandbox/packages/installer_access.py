"""What the installer may reach, and so whether the packages' own scripts may run in it.

They may only if the installer can reach nothing but the index, and holds no credential.
"""

import os
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Literal

from hutch._model.backend import Backend
from hutch._model.hosts import parse_pattern
from hutch._model.operations import Spec
from hutch._model.policy import Policy
from hutch._sandbox.packages.index import PackageIndex

Network = Literal["listed", "host", "given"]
"""An allow-list; the host's network; or whatever the backend was set up with."""

_MORE_HOSTS = "HUTCH_INDEX_HOSTS"
_FILE_HOSTS = {
    "pypi.org:443": "files.pythonhosted.org:443",
    "test.pypi.org:443": "test-files.pythonhosted.org:443",
}


@dataclass(frozen=True)
class InstallerAccess:
    index: PackageIndex
    network: Network

    def why_no_scripts(self) -> str | None:
        with_login = [source for source in self.index.sources if source.login]
        if self.network != "listed":
            return "this backend cannot keep an installer to the index"
        if not all(map(self.index.is_verified, with_login)):
            return "the index's credentials can be kept from them only over verified HTTPS"
        texts = (source.login.text() for source in with_login if source.login)
        if not all(
            text.isascii() and text.isprintable() and text == text.strip() for text in texts
        ):
            return "only credentials in plain ASCII can be kept from them"
        if with_login and find_spec("cryptography") is None:
            return "keeping the index's credentials from them takes `pip install cryptography`"
        return None

    def hosts(self) -> list[str]:
        remote = [source for source in self.index.sources if not source.is_local]
        entries = [source.authority for source in remote]
        entries += filter(None, (_FILE_HOSTS.get(source.authority) for source in remote))
        more = os.environ.get(_MORE_HOSTS, "").replace(",", " ").split()
        return entries + [str(parse_pattern(entry, _MORE_HOSTS)) for entry in more]


async def find_network(backend: Backend, spec: Spec) -> Network:
    networks: tuple[Network, ...] = ("listed", "host")
    for network in networks:
        if "network" not in await backend.check(installer_spec(spec, _probe_policy(network))):
            return network
    return "given"


def installer_spec(spec: Spec, policy: Policy) -> Spec:
    """The same programs as `spec` has, and nothing else of it."""
    return Spec(
        policy, image=spec.image, python=spec.python, language=spec.language, single_use=True
    )


@cache
def _probe_policy(network: Network) -> Policy:
    return Policy(network="host" if network == "host" else ["localhost"])
