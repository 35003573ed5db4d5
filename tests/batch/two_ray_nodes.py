"""What test_batch_on_ray.py runs, in a process that can be given a network namespace."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gauntlet
import secluded
from support_batch import processes_with, sleeper, until

import hutch


def ancestors(pid):
    parents = processes_with("")
    while pid := parents.get(pid):
        yield pid


def command_line(address):
    jobs = [{"id": n, "code": f"print({n})", "cases": [{"expected": "1"}]} for n in range(3)]
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))
    command = [sys.executable, "-m", "hutch", "batch", "jobs.jsonl", "--ray", address]
    lines = subprocess.check_output(command).splitlines()
    passed = sorted((record["id"], record["passed"]) for record in map(json.loads, lines))
    assert passed == [(0, False), (1, True), (2, False)]


def a_batch_that_no_node_can_run():
    options = {"executor": "ray", "backend": "native", "isolation": "vm", "concurrency": 1}
    (outcome,) = hutch.run_many([""], **options)
    assert "no Ray node can run this batch: native isolates as" in str(outcome.error), outcome


def losing_a_node(cluster):
    """Both nodes are in the middle of a job when one is killed."""
    (node,) = cluster.worker_nodes
    raylet = node.all_processes["raylet"][0].process.pid
    code, word = sleeper()

    def sabotage():
        until(lambda: len(processes_with(word)) == 2, 120)
        first = set(processes_with(word))
        (doomed,) = (pid for pid in first if raylet in ancestors(pid))
        cluster.remove_node(node, allow_graceful=False)
        until(lambda: doomed not in processes_with(word))  # nothing outlives its node
        os.kill(*first - {doomed}, signal.SIGTERM)
        os.kill(*until(lambda: processes_with(word).keys() - first, 120), signal.SIGTERM)

    jobs = list(gauntlet.jobs(45, hostile_every=5))
    jobs[15:15] = [hutch.Job(code, timeout=120)] * 2
    jobs.append(hutch.Job("print(1)", id=(0, "accepted"), cases=[{"compare": lambda a, _: int(a)}]))
    saboteur = threading.Thread(target=sabotage, daemon=True)
    saboteur.start()
    outcomes = list(hutch.run_many(jobs, executor="ray"))
    saboteur.join()
    assert [outcome.job for outcome in outcomes] == jobs
    sleepers, outcomes[15:17] = outcomes[15:17], []
    assert sorted((each.attempts, each.result.exit_code) for each in sleepers) == [
        (1, 143),
        (2, 143),
    ]
    assert [each.judgement.verdict for each in outcomes] == [each.job.id[1] for each in outcomes]


if __name__ == "__main__":
    secluded.seclude()
    import ray

    with secluded.ray_cluster(1, 1) as cluster:
        command_line(cluster.address)
        ray.init(cluster.address, logging_level="ERROR")
        a_batch_that_no_node_can_run()
        losing_a_node(cluster)
