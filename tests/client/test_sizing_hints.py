"""Programs size themselves for the sandbox, and not for the host."""

import pytest
from support_callers import call, parametrize  # noqa: F401

import hutch

# ruff: noqa: F811

JAVA = """
public class Garbage {
    static byte[] last;
    public static void main(String[] args) {
        for (int i = 0; i < 2000; i++) last = new byte[1 << 20];
        Runtime runtime = Runtime.getRuntime();
        System.out.println((runtime.maxMemory() >> 20) + " " + runtime.availableProcessors());
    }
}
"""
NODE = """
const recent = [];
for (let i = 0; i < 1200; i++) {
  recent.push(Array.from({ length: 10000 }, (_, j) => ({ j })));
  if (recent.length > 120) recent.shift();
}
"""


@pytest.mark.needs("java")
@parametrize("native", "landlock-ordinary")
def test_java_collects_its_garbage_within_memory(call):
    program = """
        with hutch.Sandbox(backend=backend, files={"Garbage.java": source}, timeout=100) as box:
            print(json.dumps(box.exec("java Garbage.java").check().stdout.split()))
    """
    heap, processors = map(int, call(program, source=JAVA))
    assert (100 < heap <= 128, processors) == (True, 1)


@pytest.mark.needs("node")
@pytest.mark.usefixtures("native")
def test_node_collects_its_garbage_within_memory_and_a_hog_is_still_named():
    assert hutch.run(NODE, "node", timeout=100).status == "ok"
    assert hutch.run(NODE.replace("> 120", "> 1200"), "node", timeout=100).status == "memory_limit"


@parametrize("native", "native-ordinary", "bubblewrap")
def test_the_limits_are_where_a_container_has_them(call):
    program = """
        code = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes cpu.max; "
        code += "echo 1 2>/dev/null > memory.max || echo fixed"
        result = hutch.run(code, "bash", backend=backend, memory="100m")
        print(json.dumps(result.stdout.splitlines()))
    """
    assert call(program) == [str(100 * 2**20), str(100 * 2**20), "100000 100000", "fixed"]


@pytest.mark.usefixtures("native")
def test_the_callers_own_flags_come_last_and_so_win():
    env = {"NODE_OPTIONS": "--max-old-space-size=99", "GOMEMLIMIT": "1GiB"}
    result = hutch.run("echo $NODE_OPTIONS $GOMEMLIMIT", "bash", env=env)
    assert result.stdout == "--max-old-space-size=256 --max-old-space-size=99 1GiB\n"


@pytest.mark.usefixtures("native")
def test_no_limit_sets_nothing():
    code = "env | grep -E 'JAVA|NODE_OPTIONS|GOMEM|DOTNET'; find /sys -type f"
    assert hutch.run(code, "bash", memory="unlimited", cpus="unlimited").stdout == ""
