"""Hosts on one machine, joined by a bridge that has no route out. Each has its own name, processes and folders."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from pipeline.execute.ray import cluster
from tests.support.clusters import wait_for
from tests.support.paths import ROOT

VENV = Path(sys.prefix).resolve()
OUTSIDE = "10.77.0.1"  # the tests' own address on the bridge
_BRIDGE = "hosts"
_SPACES = ["--net", "--mount", "--uts", "--ipc", "--pid"]

# Its arguments are the folders that the host shares with this machine. The checkout and /tmp are otherwise hidden.
_BOOT = """
set -e
hostname "$NAME"
for folder; do exec {opened}<"$folder"; shared+=("$opened"); done
for file in hosts nsswitch.conf; do mount --bind "$file" "/etc/$file"; done
for folder in /run /dev/shm "$CHECKOUT" "$(dirname "$VENV")"; do mount -t tmpfs none "$folder"; done
mount --no-canonicalize --bind . /tmp
for opened in "${shared[@]}"; do
    mkdir -p "$1"
    mount --no-canonicalize --bind "/proc/self/fd/$opened" "$1"
    shift
done
touch /tmp/booted
while :; do sleep 3600; done
"""


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


class Network:
    def __init__(self, folder, names, shared=(), environment=None):
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 2)}
        self.hosts = {}
        ip(f"link add {_BRIDGE} type bridge")
        try:
            ip(f"address add {OUTSIDE}/24 dev {_BRIDGE}")
            ip(f"link set {_BRIDGE} up")
            for name in names:
                self.hosts[name] = Host(folder / name, self.addresses, environment or {})
                self.hosts[name].boot([VENV, *shared])
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self.hosts

    def __exit__(self, *_):
        for host in self.hosts.values():
            host.switch_off()
        ip(f"link delete {_BRIDGE}")


class Host:
    def __init__(self, disk, addresses, environment):
        """`disk` is the folder that the host sees as /tmp."""
        self.name, self.address, self.disk = disk.name, addresses[disk.name], disk
        (disk / "home").mkdir(parents=True)
        (disk / "home/ray_bootstrap_config.yaml").write_text("{}")
        known = addresses | {"localhost": "127.0.0.1", self.name: "127.0.1.1"}  # as Debian's installer writes it
        (disk / "hosts").write_text("".join(f"{address} {name}\n" for name, address in known.items()))
        (disk / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")  # no DNS
        self.environment = cluster._QUIET | cluster._FRUGAL | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        self.environment |= {"HOME": "/tmp/home", "PATH": f"{VENV}/bin:/usr/sbin:/usr/bin:/bin", "LANG": "C.UTF-8"}
        self.environment |= environment
        self._started = []

    def boot(self, shared):
        own = ["setpriv", "--pdeathsig=KILL", "unshare", *_SPACES, "--mount-proc", "--kill-child"]
        settings = os.environ | {"NAME": self.name, "CHECKOUT": str(ROOT), "VENV": str(VENV)}
        self._machine = psutil.Popen([*own, "bash", "-c", _BOOT, "-", *shared], cwd=self.disk, env=settings)
        wait_for(lambda: (self.disk / "booted").exists() or self._machine.poll() is not None)
        (self._init,) = self._machine.children()
        ip(f"link add {self.name} master {_BRIDGE} up type veth peer name eth0 netns {self._init.pid}")
        self.run("sh", "-ec", f"ip address add {self.address}/24 dev eth0; ip link set eth0 up; ip link set lo up")

    def switch_off(self):
        """All of its processes end with its first."""
        subprocess.run(["ip", "link", "delete", self.name], check=False)
        self._machine.kill()
        for process in (self._machine, *self._started):
            process.wait()

    def cut(self):
        """As a dead switch port: its packets vanish, and neither side is told."""
        ip(f"link set {self.name} nomaster")

    def restore(self):
        ip(f"link set {self.name} master {_BRIDGE}")

    def run(self, *command, **environment):
        options = {"env": self.environment | environment, "capture_output": True, "text": True, "timeout": 300}
        done = subprocess.run(self._entering(command), **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *command, until):
        """Starts a daemon, and waits until its log holds this text."""
        log = self.disk / f"daemon-{len(self._started)}.log"
        with log.open("w") as file:
            daemon = subprocess.Popen(self._entering(command), env=self.environment, stdout=file, stderr=file)
        self._started.append(daemon)
        wait_for(lambda: until in log.read_text() or daemon.poll() is not None, explain=log.read_text)
        assert daemon.poll() is None, log.read_text()
        return daemon

    def processes(self):
        """Their command lines."""
        return self.run("ps", "-eo", "args")

    def _entering(self, command):
        return ["nsenter", f"--target={self._init.pid}", *_SPACES, "env", "--chdir=/tmp", *map(str, command)]
