import pytest

from pipeline.execute.progress.bottleneck import find_bottleneck
from pipeline.execute.resources import Node, ResourceOptions, plan_resources
from stages.core.meter import Metrics

PLAN = plan_resources(ResourceOptions(cpu_actors=4, fetch_actors=1), [Node(16, 1)], 10**6)


@pytest.mark.parametrize(
    ("seconds", "counts", "busy", "stage", "key"),
    [
        ({"generate": 95, "engine_idle": 5, "preprocess": 90}, {}, 0.95, "generate", "add GPUs or nodes"),
        ({"generate": 100}, {"decode_steps": 10, "steps_with_full_kv_cache": 9}, 1, "generate", "kv_cache_gb"),
        (
            {"generate": 9, "generate.decode": 8},
            {"decode_steps": 9, "steps_at_max_batch": 9},
            1,
            "generate",
            "max_batch",
        ),
        ({"generate": 9}, {"ended_by_stop": 9, "rows_with_full_image_memory": 8}, 1, "generate", "image_memory_gb"),
        ({"generate": 40, "engine_idle": 60, "preprocess": 390, "fetch": 99}, {}, 0.4, "preprocess", "cpu_actors"),
        ({"generate": 40, "engine_idle": 60, "preprocess": 100, "fetch": 99}, {}, 0.4, "fetch", "fetch_actors"),
    ],
)
def test_the_bottleneck_is_named_with_the_key_that_relieves_it(seconds, counts, busy, stage, key):
    metrics = Metrics()
    metrics.seconds.update(seconds)
    metrics.counts.update(counts)
    found = find_bottleneck(metrics, PLAN)
    assert (found.engine_busy, found.stage) == (busy, stage)
    assert key in found.advice
