"""The manifests on a real API server, and the crontab in cron's parser. test_image.py runs the manifests' commands."""

import os
import subprocess
import sys

import pytest

from tests.infra.kube.api import control_plane, needs_kuberay
from tests.infra.kube.ray_cluster import groups_of, manifest, pod_of
from tests.support.clusters import ROOT, wait_for
from tests.support.hub import Hub
from tests.support.jobs.echo import stored

CLUSTER = manifest("infra/raycluster.yaml")


@pytest.fixture(scope="module")
def api(tools, tmp_path_factory):
    with control_plane(tools, tmp_path_factory.mktemp("kubernetes")) as started:
        yield started


@pytest.mark.parametrize("group", groups_of(CLUSTER))
def test_each_groups_template_makes_a_pod_that_is_evicted_last(api, group):
    """A CRD's schema does not hold the rules for a pod, such as that its GPUs have a limit."""
    api.apply(document=(pod := pod_of(CLUSTER, groups_of(CLUSTER)[group])))
    assert api.get("pod", pod["metadata"]["name"])["status"]["qosClass"] == "Guaranteed"


@pytest.mark.slow
@needs_kuberay
@pytest.mark.parametrize("name", ["infra/raycluster.yaml", "jobs/rayjob.yaml"])
def test_the_ray_resources_apply_and_would_not_with_a_misspelt_field(api, name):
    api.install_kuberay_crds()
    assert api.apply(name).endswith("created\n")
    (misspelt := manifest(name))["spec"]["entryPoint"] = "panscan"
    with pytest.raises(AssertionError, match=r'unknown field "spec\.entryPoint"'):
        api.apply(document=misspelt)


def test_the_schedule_applies_and_a_job_that_exits_2_is_not_tried_again(api):
    api.apply("jobs/nightly.yaml")
    pod = api.start_job("panscan-nightly", "refused")
    assert pod["status"]["qosClass"] == "Guaranteed"
    api.end_pod(pod, 2)
    assert (wait_for(lambda: api.outcome("refused")), len(api.pods_of("refused"))) == ("PodFailurePolicy", 1)


@pytest.mark.slow
def test_a_scheduled_job_that_exits_1_is_tried_again(api):
    api.apply("jobs/nightly.yaml")
    api.end_pod(api.start_job("panscan-nightly", "failed"), 1)
    wait_for(lambda: len(api.pods_of("failed")) == 2)


@pytest.mark.parametrize(("hour", "status"), [("2", 0), ("24", 1)])
def test_cron_takes_the_crontab_and_would_not_with_a_bad_hour(tmp_path, hour, status):
    (tmp_path / "crontab").write_text((ROOT / "jobs/crontab").read_text().replace("\n0 2 ", f"\n0 {hour} "))
    assert subprocess.run(["crontab", "-n", tmp_path / "crontab"]).returncode == status


@pytest.mark.slow
def test_the_crontabs_command_runs_in_crons_bare_environment_and_the_next_night_redoes_nothing(
    tmp_path, server, checkpoint
):
    (line,) = (line for line in (ROOT / "jobs/crontab").read_text().splitlines() if not line.startswith("#"))
    command = line.split(maxsplit=5)[5]
    assert "%" not in command  # cron would end the line there
    (clone := tmp_path / "panscan").mkdir()
    for name, target in {".venv": sys.prefix, "configs": ROOT / "configs", "examples": ROOT / "examples"}.items():
        os.symlink(target, clone / name)
    model = manifest("configs/caption.yaml")["model"]["name"]
    server.routes = Hub(model, checkpoint("idefics3"), lambda handler, _, content: handler.wfile.write(content))
    environment = {"HOME": tmp_path, "PATH": "/usr/bin:/bin", "HF_ENDPOINT": server.url, "PYTHONPATH": ROOT}

    def night():
        status = subprocess.run(["/bin/sh", "-c", command], cwd=tmp_path, env=environment, timeout=300).returncode
        assert status == 0, (tmp_path / "panscan.log").read_text()
        return stored(clone / "out/captions")

    first = night()
    assert set(first) == {path.name for path in (ROOT / "examples/photos").iterdir()}
    assert night() == first
