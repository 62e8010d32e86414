"""Finds this machine's GPUs, and refuses one that torch cannot use, with the cause and the fix."""

import os
import re
from pathlib import Path

import torch

from stages.core.errors import UsageError, first_line

_DEVICE_FILES = Path("/dev")


def count_gpus() -> int:
    """With a driver that torch cannot use, its own count is 0, or is NVML's, which does not start CUDA."""
    if not torch.cuda.device_count() and not _system_has_a_gpu():
        return 0
    require_gpus()
    return torch.cuda.device_count()


def require_gpus() -> None:
    """Runs no kernel: that would hold GPU memory in a process that may leave the work to another."""
    if problem := _cannot_start() or _lacks_kernels():
        raise UsageError(f"torch cannot use the GPU: {problem}. To run on the CPU, set resources.gpus_per_engine=0")


def _system_has_a_gpu() -> bool:
    """A container with no GPU still sees the host's /proc/driver/nvidia, and a Slurm job files that it may not open."""
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return False  # such as "" or -1
    return any(os.access(path, os.R_OK | os.W_OK) for path in _DEVICE_FILES.glob("nvidia[0-9]*"))


def _cannot_start() -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a CPU-only build; install a CUDA build of torch and torchvision"
    try:
        torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return _explain(first_line(error))
    return None


def _explain(error: str) -> str:
    """The patterns are the words of torch's c10/cuda/CUDAFunctions.cpp, and of the CUDA errors that it quotes."""
    if old := re.search(r"too old \(found version (\d+)\)", error):
        driver = f"{int(old[1]) // 1000}.{int(old[1]) % 1000 // 10}"
        return (
            f"the NVIDIA driver supports CUDA {driver}, and torch {torch.__version__} needs {torch.version.cuda}; "
            f"update the driver, or install a torch and torchvision built for CUDA {driver.partition('.')[0]}"
        )
    if "Found no NVIDIA driver" in error:
        return (
            "the driver's library, libcuda.so.1, was not found; add its folder to LD_LIBRARY_PATH, "
            "or start the container with NVIDIA's runtime and NVIDIA_DRIVER_CAPABILITIES=compute,utility"
        )
    if re.search("stub library|unsupported display driver|forward compatibility", error):
        return (
            f"the libcuda.so.1 that was found is not the running driver's ({error.rpartition('? ')[2]}); "
            "take CUDA's stubs and compat folders off LD_LIBRARY_PATH, or reboot if the driver was just updated"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    which = "the GPU" if visible is None else f"the GPUs of CUDA_VISIBLE_DEVICES={visible}"
    return f"CUDA did not start ({error.rpartition('? ')[2]}); check that nvidia-smi works here and lists {which}"


def _lacks_kernels() -> str | None:
    """torch only warns of this. Machine code (sm) runs within its major version, and PTX (compute) on any later GPU."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none in a ROCm build
    built = [(kind, (int(major), int(minor))) for kind, major, minor in targets]
    for index in range(torch.cuda.device_count() if built else 0):
        major, minor = torch.cuda.get_device_capability(index)
        if not any(code <= (major, minor) and (kind == "compute" or code[0] == major) for kind, code in built):
            return (
                f"torch {torch.__version__} has no kernels for GPU {index}, {torch.cuda.get_device_name(index)} "
                f"(sm_{major}{minor}), only for {', '.join(torch.cuda.get_arch_list())}; install a torch and "
                "torchvision built for it, or leave that GPU out of CUDA_VISIBLE_DEVICES"
            )
    return None
