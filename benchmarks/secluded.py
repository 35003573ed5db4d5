"""A Ray cluster on this machine, in a network namespace that has only loopback.

Ray looks for outside addresses when it starts, and listens on every one.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import tempfile

_CLONE_NEWNET = 0x40000000
_OBJECT_STORE = 100 * 2**20


def seclude():
    """Move this process. Call it before any thread is started, as those would stay behind."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        code = ctypes.get_errno()
        raise OSError(
            code, f"cannot make a network namespace, which takes root: {os.strerror(code)}"
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


@contextlib.contextmanager
def ray_cluster(*cpus):
    """One node for each number of CPUs, the head first. Nothing is connected to it yet."""
    if [name for _, name in socket.if_nameindex() if _is_up(name)] != ["lo"]:
        raise RuntimeError("call seclude() first")
    import ray
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:  # sockets need it short
        # Or Ray would leave a token in the home folder, and its address for others to find.
        os.environ.update(RAY_TMPDIR=folder, RAY_AUTH_TOKEN=os.urandom(32).hex())
        cluster = Cluster()
        try:
            for count in cpus:
                add_node(cluster, count)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def add_node(cluster, cpus):
    options = {"object_store_memory": _OBJECT_STORE, "node_ip_address": "127.0.0.1"}
    cluster.add_node(num_cpus=cpus, include_dashboard=False, **options)


def _is_up(interface):
    return bool(subprocess.check_output(["ip", "link", "show", "dev", interface, "up"]))
