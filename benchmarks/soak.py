"""Kills parts of running jobs at random, and checks that every row ends once, with the reply of an undisturbed run."""

import argparse
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.support.clusters import Cluster, kill_tree
from tests.support.faults import Drill

TARGETS = ["FetchActor", "CpuActor", "EngineActor", "Writer"] * 2 + ["worker node", "driver", "driver, by SIGTERM"]


def one_job(cluster: Cluster, drill: Drill, rng: random.Random, kills: Counter[str], wanted: int) -> None:
    while True:
        with drill.start("resources.engine_actors=2", "resources.cpu_actors=2") as run:
            stopped, target = False, rng.choice(TARGETS)
            run.until(lambda: "to do" in run.stderr or run.process.poll() is not None)
            while run.process.poll() is None and kills.total() < wanted and not stopped:
                time.sleep(rng.uniform(1, 6))
                with suppress(psutil.NoSuchProcess, IndexError):  # a target that has yet to start is waited for
                    if target.startswith("driver"):
                        if run.process.poll() is not None:
                            break
                        run.process.kill() if target == "driver" else run.process.terminate()
                        stopped = True
                    elif target == "worker node":
                        kill_tree(cluster.nodes[-1])
                        cluster.add_node(cpus=2)
                    else:
                        rng.choice(cluster.titled(target)).kill()
                    kills[target] += 1
                    target = rng.choice(TARGETS)
            if (status := run.process.wait(timeout=600)) == 0:
                return
            if not stopped:  # a run that ends by itself must say why, and one more must finish its work
                print(f"A run ended with status {status}: {run.stderr.splitlines()[-1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rows", type=int, default=4000, help="in each job")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, kills = random.Random(arguments.seed), Counter[str]()
    with Cluster() as cluster:
        cluster.add_node(cpus=2)
        while kills.total() < arguments.kills:
            with tempfile.TemporaryDirectory() as folder:
                drill = Drill(
                    folder,
                    arguments.rows,
                    cluster.environment | {"RAY_ADDRESS": cluster.address},
                    questions={7: "kill decode"},
                )
                one_job(cluster, drill, rng, kills, arguments.kills)
                drill.check()
            print(f"{arguments.rows:,} rows, each once and right. Kills so far: {dict(kills)}", flush=True)


if __name__ == "__main__":
    main()
