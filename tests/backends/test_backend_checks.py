"""A backend that would fail here says so beforehand, and a list goes on to the next.

The caller takes away, from itself alone, one thing that the backend needs.
"""

import json
import subprocess
import sys

import pytest
from support_needs import require_backend

CALLER = """
import json, os, resource, sys
import hutch
from hutch._os import libc, namespaces
from hutch._launch.seccomp import filters
from hutch._launch.seccomp.bpf import ALLOW, KILL_PROCESS, argument, fail, if_any_bit, if_equal
from hutch._guest.seccomp_supervisor.seccomp_notify import install_with_listener
from hutch._launch.seccomp.filters import ABSENT, REFUSE
INVALID = fail(22)

def filtered(**rules):
    libc.install_filter(filters.build(filters.THIS_MACHINE, rules))

def listened_to():
    install_with_listener(filters.build(filters.THIS_MACHINE))

def without_network_namespaces():
    namespaces.enter_user_namespace(0, (1000, 1000))
    namespaces.write_setting("/proc/sys/user/max_net_namespaces", "0")

backend, obstacle = sys.argv[1:]
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
exec(obstacle)
ran_on = hutch.run("", backend=[backend, "host"]).check().backend
try:
    hutch.run("", backend=backend)
except hutch.BackendUnavailableError as error:
    print(json.dumps([ran_on, str(error)]))
"""
NO_KILLABLE_WAIT = "filtered(seccomp=if_any_bit(argument(1), 1 << 5, INVALID, ALLOW))"
NO_FILTERS = "filtered(prctl=if_equal(argument(0), libc.PR_SET_SECCOMP, INVALID, ALLOW))"
OBSTACLES = {
    "landlock-linux-5.14": (NO_KILLABLE_WAIT, "Linux 5.19"),
    "landlock-no-addfd": (
        "filtered(ioctl=if_equal(argument(1), 0x40182103, INVALID, ALLOW))",
        "Linux 5.19",
    ),
    "landlock-second-listener": ("listened_to()", "another program already answers"),
    "landlock-killed": ("filtered(seccomp=KILL_PROCESS)", "killed when it uses seccomp"),
    "landlock-too-many-layers": ("filtered(landlock_restrict_self=fail(7))", "landlock_restrict"),
    "landlock-no-capset": ("filtered(capset=REFUSE)", "capset"),
    "native-no-network-namespaces": ("without_network_namespaces()", "user.max_net_namespaces"),
    "native-no-filters": (NO_FILTERS, "prctl"),
    "native-no-setns": ("filtered(setns=REFUSE)", "setns"),
    "native-killed": ("filtered(open_tree=KILL_PROCESS)", "a seccomp filter kills"),
    "bubblewrap-no-filters": (NO_FILTERS, "PR_SET_SECCOMP"),
    "bubblewrap-no-memfd": ("filtered(memfd_create=ABSENT)", "memfd_create"),
    "firejail-no-filters": (NO_FILTERS, "does not work here"),
}
WASM_OBSTACLES = {
    "address-space": ("resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))", "ulimit -v"),
    "executable-memory": (
        "filtered(mprotect=if_any_bit(argument(2), 4, REFUSE, ALLOW))",
        "MemoryDenyWriteExecute",
    ),
}


def run_as_caller(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def assert_passed_over(backend, obstacle, cause, run=run_as_caller):
    done = run("-c", CALLER, backend, obstacle)
    assert done.stdout, done.stderr
    ran_on, reason = json.loads(done.stdout)
    assert ran_on == "host"
    assert cause in reason


@pytest.mark.parametrize("case", OBSTACLES)
def test_a_backend_that_would_fail_is_passed_over(case):
    require_backend(backend := case.partition("-")[0])
    assert_passed_over(backend, *OBSTACLES[case])


@pytest.mark.parametrize(
    "case", ["landlock-linux-5.14", "native-no-network-namespaces", "bubblewrap-no-filters"]
)
def test_and_for_an_ordinary_user_too(case, ordinary_user):
    require_backend(backend := case.partition("-")[0])
    assert_passed_over(backend, *OBSTACLES[case], run=ordinary_user.run)


@pytest.mark.usefixtures("wasm")
@pytest.mark.parametrize("case", WASM_OBSTACLES)
def test_wasm_is_passed_over_where_wasmtime_would_fail(case):
    assert_passed_over("wasm", *WASM_OBSTACLES[case])


@pytest.mark.usefixtures("native")
def test_a_lack_of_memory_is_an_error_and_no_reason_to_go_on():
    done = run_as_caller("-c", CALLER, "native", "filtered(sethostname=fail(12))")
    assert "hutch.BackendError: cannot confine a sandbox" in done.stderr


@pytest.mark.usefixtures("landlock")
def test_the_list_of_backends_says_so_too():
    listing = "; print(*(each.name for each in hutch.backends() if each.available)); sys.exit()"
    available = run_as_caller("-c", CALLER, "", NO_KILLABLE_WAIT + listing).stdout.split()
    assert "host" in available
    assert "landlock" not in available


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_the_sandbox_that_was_tried_is_the_one_that_runs_the_code(backend):
    require_backend(backend)
    count_starts = """
import sys, hutch
from hutch._launch.forked import helpers, template_client
helpers.caller_is_short_lived = True  # so that no spares are made
forks, fork = [], template_client.Template.fork
template_client.Template.fork = lambda *args, **named: forks.append(fork(*args, **named))
hutch.run("", backend=sys.argv[1], memory="99m").check()
print(len(forks))
"""
    assert run_as_caller("-c", count_starts, backend).stdout == "1\n"
