"""Containers of the image that install/image.sh builds. They share the tests' network namespace."""

import os
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from pipeline.execute.ray import cluster
from tests.support.clusters import STORE, kill_tree

# Ray stays on loopback and reports to nobody, and a node of 16 CPUs starts no 16 idle workers.
_RAY = cluster._QUIET | cluster._LOOPBACK | cluster._FRUGAL | {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(STORE)}


class Container:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def wait(self):
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(600)
        raise AssertionError(self.output)

    def stop(self):
        if self.process.poll() is None:
            kill_tree(psutil.Process(self.process.pid))
        self.process.wait()


class Runtime(ExitStack):
    """Leaving it ends and removes its containers."""

    def __init__(self, tools, folder):
        super().__init__()
        self._folder = folder
        self._environment = os.environ | {
            "CONTAINERS_STORAGE_CONF": str(tools / "image/storage.conf"),
            "BUILDAH_RUNTIME": "runc",
        }

    def buildah(self, *arguments):
        return subprocess.check_output(["buildah", *arguments], env=self._environment, text=True).strip()

    def volume(self, files=None):
        """A folder that any user may write, as an emptyDir is."""
        (folder := Path(tempfile.mkdtemp(dir=self._folder))).chmod(0o777)
        for name, text in (files or {}).items():
            (folder / name).write_text(text)
        return folder

    def start(self, command, environment=None, mounts=None, host="localhost"):
        """`host` is a further name for loopback."""
        name = self.buildah("from", "--pull-never", f"--add-host={host}:127.0.0.1", "--dns=127.0.0.1", "panscan")
        self.callback(self.buildah, "rm", name)
        # Finding ray_bootstrap_config.yaml, Ray's daemons do not ask the cloud's metadata service where they are.
        own = self.volume({"ray_bootstrap_config.yaml": "{}"})
        mounts = {"/home/ray/ray_bootstrap_config.yaml": own / "ray_bootstrap_config.yaml"} | (mounts or {})
        options = [f"--env={key}={value}" for key, value in (_RAY | (environment or {})).items()]
        options += [f"--volume={source}:{target}" for target, source in mounts.items()]
        with (own / "log").open("w") as log:
            process = subprocess.Popen(
                ["buildah", "run", "--network=host", "--hostname=localhost", *options, name, "--", *command],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.callback((container := Container(process, own / "log")).stop)
        return container

    def run(self, command, **options):
        container = self.start(command, **options)
        assert container.wait() == 0, container.output
        return container.output
