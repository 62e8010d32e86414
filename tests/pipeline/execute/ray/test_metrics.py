"""What Prometheus would scrape from a real cluster."""

from urllib.request import Request, urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clusters import Cluster, wait_for
from tests.support.jobs.faults import FaultTest


@pytest.mark.slow
def test_a_running_jobs_counts_are_at_the_clusters_metrics_port(tmp_path):
    def scraped():
        token = {"Authorization": f"Bearer {cluster.environment['RAY_AUTH_TOKEN']}"}
        with urlopen(Request(f"http://127.0.0.1:{cluster.metrics_port}/metrics", headers=token)) as answer:
            families = text_string_to_metric_families(answer.read().decode())
        ours = (one for family in families for one in family.samples if one.name.startswith("ray_panscan_"))
        labels = ("outcome", "cause", "kind", "stage", "state")
        return {(one.name[12:], *filter(None, map(one.labels.get, labels))): one.value for one in ours}

    with Cluster(environment={"RAY_enable_metrics_collection": "1"}) as cluster:
        fault_test = FaultTest(tmp_path, 2000, cluster.environment | {"RAY_ADDRESS": cluster.address})
        with fault_test.crawling(), fault_test.start() as run:
            run.until(lambda: "rows/s" in run.stderr)
            wanted = {("errors_total", "decode: not_an_image"), ("rows_total", "done"), ("tokens_total", "completion")}
            found = wait_for(lambda: (now := scraped()).keys() >= wanted and now, 40, explain=scraped)
    assert 0 < found["errors_total", "decode: not_an_image"] <= found["rows_total", "done"] < 2000
    assert found["queued_rows", "generate"] > 0 < found["queued_rows", "waiting"]
