"""The files in infra/ and jobs/. KUBERAY_CRDS names a folder with KubeRay's CRDs, which are not ours to ship."""

import os
import shlex
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from ray.runtime_env import RuntimeEnv

from pipeline import Config
from pipeline.config.loading import load_config
from tests.support.clusters import ROOT


def documents(name):
    return list(yaml.safe_load_all((ROOT / name).read_text()))


def test_the_schedule_fits_kubernetes_schemas_never_overlaps_and_holds_a_valid_config():
    config_map, cron_job = documents("jobs/nightly.yaml")
    for document in (config_map, cron_job):
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
    assert cron_job["spec"]["concurrencyPolicy"] == "Forbid"
    assert Config.model_validate(yaml.safe_load(config_map["data"]["job.yaml"])).resources.engine_actors == (1, 8)


def test_the_ray_jobs_command_is_a_valid_config():
    (job,) = documents("jobs/rayjob.yaml")
    assert load_config(shlex.split(job["spec"]["entrypoint"])[2:]).prompt.user == "Describe this photo."


def test_the_runtime_environment_is_one_and_pins_what_was_tested():
    pins = RuntimeEnv(**documents("jobs/runtime-env.yaml")[0]).pip_config()["packages"]
    assert set(pins) <= set((ROOT / "constraints.txt").read_text().splitlines())


def closed(schema):
    """Kubernetes drops an unknown field in silence; here it is an error."""
    if isinstance(schema, dict):
        strict = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
        return strict | {key: closed(value) for key, value in schema.items()}
    return schema


@pytest.mark.skipif("KUBERAY_CRDS" not in os.environ, reason="KUBERAY_CRDS is not set")
@pytest.mark.parametrize("name", ["infra/raycluster.yaml", "jobs/rayjob.yaml"])
def test_the_ray_resources_fit_kuberays_schemas(name):
    (document,) = documents(name)
    crd = yaml.safe_load(Path(os.environ["KUBERAY_CRDS"], f"ray.io_{document['kind'].lower()}s.yaml").read_text())
    (version,) = (version for version in crd["spec"]["versions"] if version["name"] == "v1")
    jsonschema.validate(document, closed(version["schema"]["openAPIV3Schema"]))
