"""Kills and freezes parts of running jobs at random, and checks that every row ends once, with its right reply.

The jobs take turns: a plain one, one that is planned as a large one, and one with steps, which is planned so too.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle

import psutil

from tests.support.clusters import Cluster, kill_tree
from tests.support.jobs.faults import LARGE, FaultTest
from tests.support.processes import Watched

ACTORS = ["FetchActor", "CpuActor", "EngineActor"]
TARGETS = [*ACTORS, *ACTORS, "Writer", "Writer", "Part", "plan", "plan", "plan", *(f"freeze {name}" for name in ACTORS)]
TARGETS += ["worker node", "driver", "driver, by SIGTERM"]
SETTINGS = ["resources.engine_actors=2", "resources.hang_minutes=0.3", "resources.parts=2"]


def strike(target: str, run: Watched, cluster: Cluster, rng: random.Random) -> None:
    if target.startswith("driver"):
        run.process.kill() if target == "driver" else run.process.terminate()
    elif target == "worker node":
        kill_tree(cluster.nodes[-1])
        cluster.add_node(cpus=2)
    elif target.startswith("freeze"):
        rng.choice(cluster.titled(target.removeprefix("freeze "))).suspend()
    else:
        rng.choice(cluster.titled(target)).kill()


def one_job(cluster: Cluster, fault_test: FaultTest, rng: random.Random, kills: Counter[str], wanted: int) -> None:
    while True:
        with fault_test.start(*SETTINGS) as run:
            target, left = "", rng.randint(8, 16)  # so that a run also gets to its end
            run.until(lambda: "to do" in run.stderr or "Planning" in run.stderr or run.process.poll() is not None)
            while run.process.poll() is None and kills.total() < wanted and left and not target.startswith("driver"):
                with suppress(psutil.NoSuchProcess, IndexError):  # there is none of that kind just now
                    time.sleep(0.1)
                    strike(target := rng.choice(TARGETS if cluster.titled("CpuActor") else ["plan"]), run, cluster, rng)
                    kills[target], left = kills[target] + 1, left - 1
                    time.sleep(rng.uniform(1, 4))
            if (status := run.process.wait(timeout=600)) == 0:
                return
            if not target.startswith("driver"):  # a run that ends by itself must say why, and one more must finish
                print(f"A run ended with status {status}: {run.stderr.splitlines()[-1]}", flush=True)
        for process in cluster.titled("Actor"):  # one that was frozen when its driver went
            with suppress(psutil.NoSuchProcess):
                process.resume()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--rows", type=int, default=2000, help="in each job")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, kills = random.Random(arguments.seed), Counter[str]()
    with Cluster() as cluster:
        cluster.add_node(cpus=2)
        for kind in cycle(["large", "steps", "plain"]):
            if kills.total() >= arguments.kills:
                break
            with tempfile.TemporaryDirectory() as folder:
                fault_test = FaultTest(
                    folder,
                    arguments.rows,
                    cluster.environment | {"RAY_ADDRESS": cluster.address, LARGE: "" if kind == "plain" else "yes"},
                    questions={7: "kill decode"} if kind == "plain" else {},
                    steps=kind == "steps",
                )
                one_job(cluster, fault_test, rng, kills, arguments.kills)
                fault_test.check()
            print(
                f"{kind}: {arguments.rows:,} rows, each once and right. So far {kills.total()}: {dict(kills)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
