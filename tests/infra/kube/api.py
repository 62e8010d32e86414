"""etcd, kube-apiserver and the Job controller, on loopback."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.clusters import ROOT, free_port, wait_for

needs_kuberay = pytest.mark.skipif(
    not os.environ.get("KUBERAY_CRDS"),
    reason="KUBERAY_CRDS is not set: name the folder ray-operator/config/crd/bases of a KubeRay checkout",
)


class Api:
    def __init__(self, binaries, folder):
        self.port, self.token = free_port(), secrets.token_hex(16)
        self.certificate, self.config = folder / "apiserver.crt", folder / "kubeconfig"
        self._command = [binaries / "kubectl", f"--kubeconfig={self.config}", f"--cache-dir={folder}/cache"]
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.write_text(json.dumps(config))

    def attempt(self, *arguments, document=None):
        command = [*self._command, *arguments]
        return subprocess.run(command, input=json.dumps(document), cwd=ROOT, capture_output=True, text=True, timeout=90)

    def kubectl(self, *arguments, document=None):
        done = self.attempt(*arguments, document=document)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def apply(self, file="-", document=None):
        """An unknown or repeated field is an error, and so is a warning."""
        return self.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", file, document=document)

    def install_kuberay_crds(self):
        files = [f"-f={Path(os.environ['KUBERAY_CRDS'], f'ray.io_{kind}.yaml')}" for kind in ("rayclusters", "rayjobs")]
        self.kubectl("apply", "--server-side", *files)
        self.kubectl("wait", "--for=condition=Established", "--timeout=80s", *files)

    def start_job(self, cron_job, name):
        """Gives the pod that the Job controller makes."""
        self.kubectl("create", "job", name, f"--from=cronjob/{cron_job}")
        return wait_for(lambda: self.pods_of(name))[0]

    def pods_of(self, job):
        return self.get("pods", f"--selector=job-name={job}")["items"]

    def end_pod(self, pod, status):
        """As a kubelet reports it."""
        (container,) = pod["spec"]["containers"]
        ended = {"name": container["name"], "state": {"terminated": {"exitCode": status}}}
        patch = {"status": {"phase": "Failed" if status else "Succeeded", "containerStatuses": [ended]}}
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--patch", json.dumps(patch))

    def outcome(self, job):
        conditions = self.get("job", job)["status"].get("conditions", [])
        return next((one["reason"] for one in conditions if one["type"] in ("Complete", "Failed")), None)


@contextmanager
def control_plane(tools, folder):
    binaries, log = tools / "kubernetes/bin", folder / "log"
    api = Api(binaries, folder)
    store, peers = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    (folder / "tokens").write_text(f"{api.token},test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True, capture_output=True)
    with ExitStack() as stack, log.open("w") as output:

        def start(program, **flags):
            command = [binaries / program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output)).kill)

        def await_answer(*arguments):
            wait_for(lambda: api.attempt("get", *arguments).returncode == 0, explain=lambda: log.read_text()[-4000:])

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # it refuses a loopback address
            secure_port=api.port,
            cert_dir=folder,
            token_auth_file=folder / "tokens",
            service_account_issuer="test",
            service_account_key_file=folder / "accounts.key",
            service_account_signing_key_file=folder / "accounts.key",
            service_cluster_ip_range="10.0.0.0/24",
        )
        await_answer("--raw=/readyz")
        start(
            "kube-controller-manager",
            kubeconfig=api.config,
            controllers="job,serviceaccount",
            leader_elect="false",
            secure_port=0,
        )
        await_answer("serviceaccount", "default")
        yield api
