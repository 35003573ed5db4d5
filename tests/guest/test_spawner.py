"""Commands that follow one another are spawned by one process, and none is the worse for it."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support_needs import require_backend

import hutch
from hutch.testing._expect import eventually

PARENT = ["sh", "-c", "echo $PPID"]
INHERITED = """
grep -E '^SigBlk|^Cpus_allowed:|^Umask' /proc/self/status; cat /proc/self/limits
cat /proc/self/oom_score_adj; ls /proc/self/fd; nice; ionice; chrt -p $$ | cut -d: -f2; pwd
test "$(cut -d' ' -f5,6 /proc/$$/stat)" = "$$ $$" && echo leads its session
"""
COUNT_FORKS = """
import os, signal
count = 1
try:
    while count < 50:
        if not os.fork():
            signal.pause()
        count += 1
except BlockingIOError:
    pass
print(count, flush=True)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.killpg(0, signal.SIGTERM)
for _ in range(count - 1):
    os.wait()
"""
# There the program often runs before the spawner that has started it goes on.
ON_ONE_PROCESSOR = """
import os, sys, hutch
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
with hutch.Sandbox(backend=sys.argv[1]) as box:
    print([box.exec(["sh", "-c", f"kill -9 $PPID; exit {n}"]).exit_code for n in range(60)])
"""


@pytest.fixture(params=["native", "landlock"])
def backend(request):
    require_backend(request.param)
    return request.param


def open_sandbox(backend, **options):
    """One that has a spawner."""
    try:
        box = hutch.Sandbox(backend=backend, cpus=64, **options)
        box.exec(["true"]).check()
    except hutch.PolicyError:
        pytest.skip("without a cgroup, each command has a subreaper instead")
    return box


@pytest.fixture
def box(backend):
    with open_sandbox(backend) as box:
        yield box


def parent_of_next(box):
    return int(box.exec(PARENT).check().stdout)


@contextmanager
def sleeper(box):
    process = box.spawn(["sleep", "60"])
    yield process
    process.kill()
    process.wait()


def forked(box, command):
    """Its result while something else runs, when a fork of the guest becomes the command."""
    with sleeper(box):
        return box.exec(command)


def test_commands_in_a_row_share_a_parent_that_is_not_the_guest(box):
    spawner = parent_of_next(box)
    assert parent_of_next(box) == spawner != int(forked(box, PARENT).stdout)


def test_a_spawned_program_inherits_what_a_forked_one_does(box):
    spawned = box.exec(INHERITED).check().stdout
    assert "leads its session" in spawned
    assert spawned == forked(box, INHERITED).check().stdout


def test_a_spawned_program_ignores_no_signal(box):
    assert int(box.exec(["grep", "SigIgn", "/proc/self/status"]).stdout.split()[1], 16) == 0


@pytest.mark.parametrize("program", ["missing", "./missing", "./data", "./text", "/tmp"])
def test_a_program_that_cannot_start_is_explained_alike(box, program):
    box.exec("echo > data; echo true > text; chmod +x text").check()
    spawned, usual = box.exec([program]), forked(box, [program])
    assert (spawned.exit_code, spawned.stderr) == (usual.exit_code, usual.stderr)
    assert spawned.exit_code == (127 if "missing" in program else 126)
    assert box.exec(["echo", "next"]).stdout == "next\n"


@pytest.mark.parametrize("name", ["KILL", "STOP", "TERM"])
def test_a_program_that_signals_the_spawner_keeps_its_own_status(box, name):
    for code in range(5):
        result = box.exec(f"kill -{name} $PPID; echo alive; exit {code}", timeout=10)
        assert (result.exit_code, result.stdout, result.limits_hit) == (code, "alive\n", set())


def test_a_spawner_that_is_killed_before_it_reports_the_pid(box):
    caller = [sys.executable, "-c", ON_ONE_PROCESSOR, box.backend]
    assert subprocess.check_output(caller, text=True, timeout=60) == f"{[*range(60)]}\n"


@pytest.mark.parametrize(
    "change",
    [
        "prlimit --pid $PPID --fsize=1",
        "prlimit --pid $PPID --nofile=4",
        "renice -n 7 -p $PPID",
        "chrt --idle -p 0 $PPID",
        "ionice -c 3 -p $PPID",
        "taskset -p 1 $PPID",
    ],
    ids=["file-size", "open-files", "priority", "policy", "io-priority", "affinity"],
)
def test_a_change_to_the_spawner_does_not_reach_the_next_command(box, change):
    before = box.exec(INHERITED).check().stdout
    box.exec(change).check()
    assert box.exec(INHERITED).check().stdout == before


@pytest.mark.parametrize("policy", [None, "workstation"])
def test_the_code_cannot_read_its_parent(backend, policy):
    with hutch.Sandbox(backend=backend, policy=policy) as box:
        assert [box.exec("exec 3< /proc/$PPID/mem").ok for _ in range(2)] == [False, False]


def test_the_spawner_is_not_the_first_to_go_when_memory_runs_out(native):
    with open_sandbox("native") as box:
        script = "read go; cat /proc/$$/oom_score_adj /proc/$PPID/oom_score_adj"
        scores = box.exec(script, stdin="go\n")  # which comes once the spawner has answered
    own, spawner = map(int, scores.stdout.split())
    assert own == 1000 > spawner


def test_the_process_limit_is_exact_for_each_command(backend):
    with open_sandbox(backend, processes=6) as box:
        for _ in range(3):
            result = box.exec([sys.executable, "-c", COUNT_FORKS])
            assert (result.stdout, result.limits_hit) == ("6\n", {"processes"})
            assert not box.exec(["true"]).limits_hit


def test_a_command_starts_although_others_have_used_up_the_limit(backend):
    with open_sandbox(backend, processes=1) as box:
        result = forked(box, ["true"])
    assert (result.status, result.limits_hit) == ("ok", set())


def test_usage_counts_neither_the_spawner_nor_an_earlier_command(box):
    work = "held = b'x' * (64 << 20); import time\nwhile time.process_time() < 0.2: pass"
    heavy = box.exec([sys.executable, "-c", work]).usage
    assert heavy.cpu_time >= 0.2 and heavy.peak_memory >= 64 << 20
    for light in [box.exec(["true"]).usage for _ in range(4)]:
        assert light.cpu_time < 0.1 and light.peak_memory < 16 << 20
    for _ in range(10):
        with sleeper(box):
            assert box.usage().processes == 1


def test_commands_side_by_side_keep_their_own_results(box):
    def work(code):
        result = box.exec(["sh", "-c", f"cat; exit {code}"] if code else ["missing"], stdin="in")
        return result.exit_code, result.stdout

    codes = [0, 1, 2, 3] * 15
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(work, codes)] == [(code, "in") if code else (127, "") for code in codes]


def test_a_script_can_follow_programs(box):
    result = box.run("import os; print(sorted(os.listdir('/proc/self/fd')))")
    assert result.stdout == "['0', '1', '2', '3']\n"


def test_a_signal_reaches_the_program_and_not_the_spawner(box):
    spawner = parent_of_next(box)
    with sleeper(box) as process:
        process.signal(signal.SIGUSR1)
        assert process.wait().exit_code == 128 + signal.SIGUSR1
    assert parent_of_next(box) == spawner


def test_what_a_program_leaves_behind_lives_on_and_is_reaped(box):
    orphan = int(box.exec("sleep 60 >/dev/null 2>&1 & echo $!").stdout)
    box.exec(f"kill {orphan}").check()
    eventually(lambda: not box.exec(f"kill -0 {orphan}").ok, "it was not reaped")
