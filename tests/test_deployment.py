"""The files in infra/ and jobs/. KUBERAY_CRDS names a folder with KubeRay's CRDs, which are not ours to ship."""

import os
import shlex
import signal
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.runtime_env import RuntimeEnv

from pipeline import Config
from pipeline.config.loading import load_config
from tests.support.clusters import ROOT, wait_for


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
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [{canonicalize_name(Requirement(one).name) for one in own} for own in (needed, pins)]
    assert names[0] - names[1] == {"ray"}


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


STAND_INS = {
    "scontrol": 'if [ $1 = show ]; then echo a; echo b; else echo "scontrol $*" >>calls; fi',
    "srun": 'echo "srun $*" >>calls; exec sleep 60',
    "python": '[ "$(grep -c srun calls)" -ge "${2: -2:1}" ]',  # counts the nodes
    "panscan": """trap 'sleep 0.5; echo committed >>calls; exit 143' TERM; echo "panscan $* at $RAY_ADDRESS" >>calls
        while [ ! -e done ]; do sleep 0.1; done""",
    "sleep": 'exec /bin/sleep "$([ $1 = 3 ] && echo 0.1 || echo $1)"',
}


@pytest.mark.parametrize("in_time", [True, False])
def test_the_slurm_script_starts_ray_on_each_node_and_requeues_once_the_rows_are_committed(tmp_path, in_time):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (calls := tmp_path / "calls").touch()
    slurm = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "[a-b]",
        "SLURM_ARRAY_TASK_ID": "3",
        "SLURM_ARRAY_TASK_MAX": "15",
    }
    environment = slurm | {"PATH": f"{tmp_path}:/usr/bin:/bin", "PANSCAN_OUTPUT": "/out"}
    with subprocess.Popen([ROOT / "jobs/slurm.sh", "job.yaml"], cwd=tmp_path, env=environment) as script:
        wait_for(lambda: "panscan" in calls.read_text())
        (tmp_path / "done").touch() if in_time else script.send_signal(signal.SIGUSR1)
    head, worker, run, *end = calls.read_text().splitlines()
    assert ("--nodelist=a" in head, "--head" in head, worker.endswith("--address=a:20007")) == (True, True, True)
    assert run == "panscan run job.yaml input.shard=3/16 output.path=/out/3 at a:20007"
    assert (script.returncode, end) == ((0, []) if in_time else (143, ["committed", "scontrol requeue 7"]))
