"""Finds a run's bottleneck from the time spent in each stage."""

from dataclasses import dataclass

from pipeline.execute.resources import ResourcePlan
from stages.core.meter import Metrics

_CPU_STAGES = ("decode", "render", "pan_and_scan", "preprocess")
_BUSY = 0.85


@dataclass(frozen=True)
class Bottleneck:
    working_seconds: float  # from an engine's first row to its last
    engine_busy: float  # the share of that in which it had work
    stage: str
    advice: str


def find_bottleneck(metrics: Metrics, plan: ResourcePlan) -> Bottleneck | None:
    seconds, counts = metrics.seconds.copy(), metrics.counts.copy()
    if not seconds["generate"]:
        return None
    span = seconds["generate"] + seconds["engine_idle"]
    busy = seconds["generate"] / span
    more_cpus = ("use resources.executor=ray and " if plan.local else "") + "raise resources.cpu_actors"
    replies = sum(count for name, count in metrics.counts.items() if name.startswith("ended_by_"))
    is_short_of_memory = counts["rows_with_full_image_memory"] > replies / 2
    is_cache_full = counts["steps_with_full_kv_cache"] > counts["decode_steps"] / 2
    if busy >= _BUSY:
        stage, advice = "generate", "the model sets the pace, so add GPUs or nodes; on Ray each gets an engine"
        if counts["requests_queued"] > counts["requests"] / 2:
            advice = "if the server has room, raise resources.concurrency or resources.requests_per_minute"
        elif is_short_of_memory and not is_cache_full:
            advice = "rows waited for room for their pixels: if the machine has it, raise resources.image_memory_gb"
        elif counts["requests"]:
            advice = f"the server could be sent more at once: on a long run, {more_cpus}"
        elif is_cache_full:
            advice = "rows waited for the KV cache: raise resources.kv_cache_gb"
        elif counts["steps_at_max_batch"] > counts["decode_steps"] / 2 and seconds["generate.decode"] > span / 2:
            advice = "the batch was full: raise resources.max_batch"
    else:
        # A fetch actor counts as loaded while any download is open, so it is the cause only if the others are not.
        cpu = sum(seconds[name] for name in _CPU_STAGES) / plan.cpu.most
        fetch, read = seconds["fetch"] / plan.fetch.actors, seconds["read"] / plan.readers
        _, stage, advice = max(
            (cpu, "preprocess", f"{more_cpus}, with a core for each"),
            (
                _BUSY * fetch,
                "fetch",
                "raise fetch.per_host or fetch.concurrency" + ("" if plan.local else ", or resources.fetch_actors"),
            ),
            (read, "read", "give input.path more, smaller files, which Ray reads in parallel"),
        )
    return Bottleneck(round(span / plan.engine.most, 3), round(busy, 3), stage, advice)
