"""What a run must know of a cluster's machines before it starts: that there are enough, and that they see its files."""

import time
from collections.abc import Callable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.execute.resources import Node, ResourceOptions, gpus_per_engine
from pipeline.store.files import Output
from stages.core.errors import UsageError, first_line
from stages.io.address import locate, redact
from stages.io.patience import has_waited_within


def alive() -> list[Node]:
    found = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(resources.get("CPU", 0), resources.get("GPU", 0), resources["memory"]) for resources in found]


def await_room(options: ResourceOptions, tell: Callable[[str], None]) -> None:
    """Waits until one engine and its CPU actors could start. Asking for them is what makes an autoscaler add nodes."""
    gpus = gpus_per_engine(options, alive())
    wanted = f"{gpus:g} free GPU(s) on one node, and 2 CPUs" if gpus else "2 free CPUs"
    group = ray.util.placement_group([{"CPU": 1.0}, {"CPU": 1.0}, *([{"GPU": gpus}] if gpus else [])])
    start = time.monotonic()
    try:
        while not group.wait(timeout_seconds=3):
            if (waited := time.monotonic() - start) > 60 * options.wait_minutes:
                raise UsageError(
                    f"resources: the cluster did not get {wanted} in {waited:.0f} s (resources.wait_minutes)"
                )
            tell(f"waiting for {wanted}: {waited:.0f} s of {60 * options.wait_minutes:.0f}")
    finally:
        ray.util.remove_placement_group(group)


def check_reach(output: Output, local_paths: list[str]) -> None:
    """Each node must see this run's lock file in the output, and the input and model if they are files."""
    look = ray.remote(num_cpus=0, max_retries=0)(_unreachable)
    looks = {
        node["NodeManagerAddress"] + f" ({node['NodeID'][:8]})": look.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(output.address, output.lease, local_paths)
        for node in ray.nodes()
        if node["Alive"]
    }
    for node, answer in looks.items():
        try:
            what = ray.get(answer)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            cause = redact(str(error).strip().splitlines()[-1].strip())
            raise UsageError(f"the node {node} cannot run panscan: {cause}") from None
        except ray.exceptions.RayError:  # a node that has just left
            continue
        if what and output.exists(output.lease or "") and has_waited_within(60):  # the store was down for all
            check_reach(output, local_paths)
            return
        if what:
            raise UsageError(f"the node {node} cannot reach {what}; use a store or a mount that all nodes share")


def _unreachable(address: str, lease: str, local_paths: list[str]) -> str | None:
    try:
        if not (output := Output(address)).exists(lease):
            return f"output.path, {output}"
    except (OSError, UsageError) as error:
        return f"output.path ({first_line(error)})"
    return next((path for path in local_paths if not _exists(path)), None)


def _exists(address: str) -> bool:
    store, path = locate(address)
    return store.exists(path)
