"""A GPU that torch cannot use stops the job. The machine is a mock, and the errors are in torch's own words."""

import os
from unittest.mock import Mock

import pytest
import torch

from pipeline.execute.ray import nodes
from pipeline.execute.resources import Node, plan_resources
from stages.core.errors import UsageError
from stages.engines.transformers.model import gpus
from tests.support.command import invoke
from tests.support.jobs.echo import questions, stored
from tests.support.models.harness import Harness

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver by"
NO_LIBRARY = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed a driver"
UNEXPECTED = (
    "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling NumCudaDevices() "
    "that might have already set an error? "
)
STUB = "Error 34: CUDA driver is a stub library"
MISMATCH = "Error 803: system has unsupported display driver / cuda driver combination"
NO_FABRIC = "Error 802: system not yet initialized"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(error=None, counted=0, files=("nvidia3",), visible=None, built=True, capability=(8, 6), targets=None):
        (devices := tmp_path / "dev").mkdir()
        for name in ("nvidiactl", "nvidia-uvm", *files):
            (devices / name).touch()
        monkeypatch.setattr(gpus, "_DEVICE_FILES", devices)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=error and RuntimeError(error)))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets or ["sm_75", "sm_80", "sm_90a", "sm_100"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")

    return set_up


@pytest.fixture
def run(tmp_path, checkpoint):
    job = [f"input.path={questions(tmp_path, 1)}", f"model.name={checkpoint('gemma3')}", f"output.path={tmp_path}/out"]
    return lambda *settings: invoke("run", *job, "generation.max_new_tokens=1", *settings)


@pytest.mark.parametrize(
    ("state", "cause", "fix"),
    [
        ({"built": False}, "is a CPU-only build", "install a CUDA build"),
        ({"error": TOO_OLD}, "driver supports CUDA 12.2,", "built for CUDA 12."),
        ({"error": TOO_OLD, "counted": 1, "files": ()}, "driver supports CUDA 12.2,", "update the driver"),
        ({"error": TOO_OLD, "counted": 2}, "driver supports CUDA 12.2,", "update the driver"),
        ({"error": NO_LIBRARY}, "libcuda.so.1, was not found", "to LD_LIBRARY_PATH"),
        ({"error": NO_LIBRARY, "visible": "GPU-8932f937"}, "libcuda.so.1, was not found", "to LD_LIBRARY_PATH"),
        ({"error": UNEXPECTED + STUB, "counted": 1}, f"({STUB})", "off LD_LIBRARY_PATH"),
        ({"error": UNEXPECTED + MISMATCH}, f"({MISMATCH})", "reboot"),
        ({"error": UNEXPECTED + NO_FABRIC, "counted": 1}, f"CUDA did not start ({NO_FABRIC})", "nvidia-smi"),
        ({"error": "No CUDA GPUs are available", "visible": "7"}, "No CUDA GPUs", "CUDA_VISIBLE_DEVICES=7"),
        ({"counted": 1, "capability": (7, 0)}, "no kernels for GPU 0, Some GPU (sm_70)", "built for it"),
        ({"counted": 1, "capability": (12, 0)}, "(sm_120), only for sm_75, sm_80", "built for it"),
    ],
)
def test_it_exits_2_with_the_cause_and_the_fix(machine, run, state, cause, fix):
    machine(**state)
    ended = run()
    message = ended.stderr.splitlines()[-1]
    assert (ended.returncode, cause in message, fix in message) == (2, True, True), message
    assert message.endswith("To run on the CPU, set resources.gpus_per_engine=0")


@pytest.mark.parametrize(
    ("state", "settings"),
    [({"files": ()}, []), ({"visible": ""}, []), ({"visible": "-1"}, []), ({}, ["resources.gpus_per_engine=0"])],
)
def test_with_no_gpu_or_none_asked_for_the_job_runs_on_the_cpu(tmp_path, machine, run, state, settings):
    machine(error=NO_LIBRARY, **state)
    ended = run(*settings)
    assert (ended.returncode, "on the CPU" in ended.stderr, len(stored(tmp_path / "out"))) == (0, True, 1)


def test_a_gpu_whose_file_the_process_may_not_open_is_not_its_own(machine, monkeypatch):
    machine(error=NO_LIBRARY)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert gpus.count_gpus() == 0


@pytest.mark.parametrize(
    ("capability", "targets"), [((8, 9), None), ((9, 0), None), ((12, 0), ["compute_90"]), ((9, 4), ["gfx942"])]
)
def test_gpus_that_the_builds_code_runs_on_are_counted(machine, capability, targets):
    machine(counted=2, capability=capability, targets=targets)
    assert gpus.count_gpus() == 2


@pytest.mark.parametrize(("counted_by_ray", "files"), [(1, ()), (0, ("nvidia0",))])
def test_an_actor_refuses_it_whether_or_not_ray_has_counted_it(machine, checkpoint, counted_by_ray, files):
    harness = Harness(checkpoint("gemma3"))
    machine(error=NO_LIBRARY, files=files)
    plan = plan_resources(harness.config.pools, [Node(2, counted_by_ray)], 1)
    with pytest.raises(UsageError, match=r"libcuda\.so\.1, was not found"):
        harness.job.engine(plan, harness.meter)


@pytest.mark.ray
def test_asking_for_a_gpu_that_an_embedded_ray_could_not_see_gives_the_cause(machine, run, monkeypatch):
    machine(error=NO_LIBRARY)
    monkeypatch.setattr(nodes, "alive", lambda: [Node(2)])
    ended = run("resources.executor=ray", "resources.gpus_per_engine=1")
    assert (ended.returncode, "libcuda.so.1, was not found" in ended.stderr) == (2, True), ended.stderr
