"""The Ray executor: joins or starts a cluster, sizes the pools, and runs the graph."""

import sys
import time
from contextlib import closing

from pipeline.execution.context import Execution
from pipeline.execution.ray import cluster
from pipeline.planning.resources import ResourcePlan, plan_resources
from stages.io.address import scheme_of

_NODE_CHECK_SECONDS = 2


def run_on_ray(execution: Execution) -> ResourcePlan:
    run, progress, resources = execution.run, execution.progress, execution.options.resources
    progress.waiting_for = "starting Ray"
    with cluster.connected() as attached:
        # These import Ray, which must come after the cluster's settings.
        from pipeline.execution.ray import graph, nodes
        from pipeline.execution.ray.drain import drain
        from pipeline.execution.ray.metrics import Metrics
        from pipeline.execution.ray.sink import STARTING, Sink

        if attached:
            nodes.await_room(resources, lambda text: setattr(progress, "waiting_for", text))
            paths = [execution.work[0].shard.files[0].address, execution.job.engine_settings.model.folder]
            nodes.check_reach(run.output, [path for path in paths if path and scheme_of(path) == "file"])
        elif resources.gpus_per_engine and not any(node.gpus for node in nodes.alive()):
            execution.job.count_gpus(execution.meter)  # if there is one that Ray could not see, this raises the cause
        rows = execution.todo if run.plan.survey.is_complete else sys.maxsize
        has_urls = any(one.findings.sample.has_urls for one in run.plan.survey.surveyed)
        plan = plan_resources(resources, nodes.alive(), rows, attached, has_urls)
        execution.start(plan)
        progress.waiting_for, progress.statuses = "", [STARTING]
        next_node_check, metrics = 0.0, Metrics(str(run.output)) if attached else None

        def tick() -> None:
            nonlocal next_node_check
            if attached and plan.gpus_per_engine and time.monotonic() >= next_node_check:
                progress.waiting_for = "" if any(node.gpus for node in nodes.alive()) else "waiting for GPUs"
                next_node_check = time.monotonic() + _NODE_CHECK_SECONDS
            execution.tick(sink.commits)
            if metrics:
                metrics.update(execution.tally, execution.todo, sink.beats)

        run.signals.defer()
        with closing(Sink(execution, plan)) as sink:
            drain(graph.build(execution, plan, sink.status_board), sink, execution.begin, tick)
    return plan
