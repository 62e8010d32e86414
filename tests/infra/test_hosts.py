"""A head and two workers that share an object store, and no folder. The tests stand for the user's laptop."""

import io
import json
import re
import secrets
import shutil
import subprocess
import time
from collections import Counter
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest
import s3fs
from PIL import Image

from tests.infra.hosts import Network
from tests.support.clusters import BIN, STORE, wait_for
from tests.support.paths import ROOT
from tests.support.processes import Watched

pytestmark = pytest.mark.slow

ROWS, FREE = 1280, 64  # a test may hold all but the first rows, and those are more than one engine takes
KEY, SECRET = "tester", "a-secret-for-the-test"
FILES = {
    "recipe.py": """
import asyncio, socket
from gate import FREE, held
from helpers.sizes import area

class Measure:
    gate = None

    async def __call__(self, row):
        if row["n"] >= FREE:
            self.gate = self.gate or asyncio.create_task(asyncio.to_thread(held))
            await self.gate
        return {"area": area(row["images"][0]), "host": socket.gethostname()}
""",
    "gate.py": f"""
import socket, time
import fsspec

FREE = {FREE}

def held():
    store = fsspec.filesystem("s3", use_listings_cache=False)
    store.pipe("jobs/gate/" + socket.gethostname(), b"-")
    while store.exists("jobs/gate/shut"):
        time.sleep(1)
""",
    "helpers/sizes.py": "def area(image):\n    return image.width * image.height",
    "job.yaml": """
input: {path: "s3://jobs/input/rows.jsonl"}
steps: [{name: measure, function: "recipe.py:Measure", resources: {gpus_per_engine: 1, engine_actors: 2}}]
""",
}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, tools):
    """The nodes' environment has the store's address and keys, and the cluster's token."""
    environment = {
        "AWS_ENDPOINT_URL": "http://10.77.0.2:9000",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    names = ["store", "head", "worker1", "worker2", "bare"]
    with Network(tmp_path_factory.mktemp("disks"), names, [tools / "hosts"], environment) as started:
        settings = [f"MINIO_ROOT_USER={KEY}", f"MINIO_ROOT_PASSWORD={SECRET}", "MINIO_UPDATE=off", "MINIO_BROWSER=off"]
        started["store"].start(*settings, tools / "hosts/minio/bin/minio", "server", "/tmp/data", until="API:")
        yield started


@pytest.fixture(scope="module")
def store(hosts):
    endpoint = hosts["store"].environment["AWS_ENDPOINT_URL"]
    store = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False)
    store.mkdir("jobs")
    store.pipe({f"jobs/input/{n}.png": png(n + 1) for n in range(ROWS)})
    rows = (json.dumps({"id": f"r{n}", "n": n, "image": f"{n}.png"}) for n in range(ROWS))
    store.pipe("jobs/input/rows.jsonl", "\n".join(rows).encode())
    return store


def png(width):
    Image.new("RGB", (width, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def start_ray(host, *options):
    sizes = [f"--node-ip-address={host.address}", f"--object-store-memory={STORE}"]
    return host.start("ray", "start", "--block", *sizes, *options, until="block forever")


def start_head(host, cpus):
    return start_ray(host, "--head", f"--num-cpus={cpus}", "--dashboard-host=0.0.0.0", "--include-log-monitor=false")


class Cluster:
    def __init__(self, hosts):
        self.head, self.workers, self.daemons = hosts["head"], [hosts["worker1"], hosts["worker2"]], {}
        start_head(self.head, cpus=0)

    def join(self):
        """Starts Ray on each worker that has none, as Kubernetes would."""
        for host in self.workers:
            if host not in self.daemons or self.daemons[host].poll() is not None:
                self.daemons[host] = start_ray(
                    host, f"--address={self.head.address}:6379", "--num-cpus=2", "--num-gpus=1"
                )

    def has_given_up_on(self, host):
        (log,) = self.head.disk.glob("ray/session_2*/logs/gcs_server.out")
        return any("dead" in line and host.address in line for line in log.read_text().splitlines())


@pytest.fixture(scope="module")
def started(hosts):
    return Cluster(hosts)


@pytest.fixture
def cluster(started):
    started.join()
    return started


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def submitting(head, project, *command):
    """The laptop has the cluster's token, and no key to the store."""
    environment = {name: value for name, value in head.environment.items() if not name.startswith("AWS_")}
    environment |= {"HOME": str(head.disk / "home"), "PYTHONPATH": str(ROOT)}
    command = [f"http://{head.address}:8265" if word == "URL" else word for word in command]
    return Watched([BIN / command[0], *command[1:]], cwd=project, env=environment, stdout=subprocess.DEVNULL)


def panscan_submit(head, project, *settings):
    return submitting(head, project, "panscan", "submit", "job.yaml", "--address", "URL", *settings)


def stored(store, output):
    parts = store.glob(f"jobs/{output}/measure/data/*.parquet")
    rows = [row for part in parts for row in pq.read_table(io.BytesIO(store.cat(part))).to_pylist()]
    return [json.loads(row["response"]) | {"id": row["id"]} for row in rows]


def check(rows):
    assert Counter((row["id"], row["area"]) for row in rows) == {(f"r{n}", 2 * (n + 1)): 1 for n in range(ROWS)}


@contextmanager
def holding(store, job):
    """Enters once both workers' engines hold rows, which wait there until the exit."""
    store.pipe("jobs/gate/shut", b"-")
    for mark in store.glob("jobs/gate/worker*"):
        store.rm_file(mark)
    try:
        job.until(lambda: len(store.glob("jobs/gate/worker*")) == 2)
        yield
    finally:
        store.rm_file("jobs/gate/shut")


def test_panscan_submit_runs_the_users_modules_on_both_workers_and_ray_job_submit_resumes_it(cluster, store, project):
    for host in (cluster.head, *cluster.workers):
        assert host.run("python", "-c", "import importlib.util as u; print(u.find_spec('pipeline'))") == "None\n"
    with panscan_submit(cluster.head, project, "output.path=s3://jobs/both", f"input.limit={ROWS - 8}") as job:
        with holding(store, job):
            pass
        assert job.wait() == 0, job.stderr
    assert {row["host"] for row in stored(store, "both")} == {"worker1", "worker2"}

    for package in ("pipeline", "stages"):
        shutil.copytree(ROOT / package, project / package)
    run = ["python", "-m", "pipeline", "run", "job.yaml", "output.path=s3://jobs/both"]
    with submitting(
        cluster.head, project, "ray", "job", "submit", "--address", "URL", "--working-dir=.", "--", *run
    ) as job:
        assert job.wait() == 0, job.stderr
    check(stored(store, "both"))
    assert not store.glob("jobs/both/measure/replaced/*.parquet")


def test_a_job_in_two_parts_has_a_driver_for_each_workers_engine_and_one_output(cluster, store, project):
    with panscan_submit(cluster.head, project, "output.path=s3://jobs/parts", "--parts=2") as job:
        assert (job.wait(), "in 2 parts" in job.stderr) == (0, True), job.stderr
    check(rows := stored(store, "parts"))
    assert {row["host"] for row in rows} == {"worker1", "worker2"}


def test_a_folder_that_only_the_head_has_is_refused(cluster, store, project):
    with panscan_submit(cluster.head, project, "output.path=/tmp/captions") as job:
        assert (job.wait(), "cannot reach output.path" in job.stderr) == (2, True), job.stderr


def test_a_run_on_the_head_names_a_worker_that_lacks_panscan(cluster, store, project):
    for package in ("pipeline", "stages"):
        shutil.copytree(ROOT / package, project / package)
    shutil.copytree(project, cluster.head.disk / "project")
    run = "cd project; python -m pipeline run job.yaml output.path=s3://jobs/lacking 2>&1; echo status $?"
    said = cluster.head.run("sh", "-c", run, RAY_ADDRESS=f"{cluster.head.address}:6379")
    assert re.search(r"the node .* cannot run panscan: .*No module named 'pipeline.*\nstatus 2\n$", said), said


@pytest.mark.parametrize("outage", ["short", "long"])
def test_a_worker_that_is_cut_off_and_comes_back_costs_no_row_and_doubles_none(cluster, store, project, outage):
    """Ray sits a short outage out. In a long one it gives the node up, whose actors live on until they hear of it."""
    with panscan_submit(cluster.head, project, f"output.path=s3://jobs/{outage}") as job:
        with holding(store, job):
            job.until(lambda: time.sleep(1) or len(stored(store, outage)) == FREE)
            worker = max(cluster.workers, key=lambda host: host.processes().count("ray::MapWorker"))
            worker.cut()
        try:
            end = time.monotonic() + 15
            job.until(lambda: cluster.has_given_up_on(worker) if outage == "long" else time.monotonic() > end)
        finally:
            worker.restore()
        assert job.wait() == 0, job.stderr
    assert cluster.has_given_up_on(worker) == (outage == "long")
    if outage == "long":
        wait_for(lambda: cluster.daemons[worker].poll() is not None, 300, worker.processes)
        wait_for(lambda: "ray::" not in worker.processes(), 300, worker.processes)
    check(stored(store, outage))


@pytest.fixture(scope="module")
def bare(hosts, tools):
    """A cluster of one node, whose Python has only Ray. A folder of wheels stands for its package index."""
    host = hosts["bare"]
    host.environment |= {"PATH": f"{tools}/hosts/bare/bin:/usr/bin:/bin"}
    host.environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{tools}/hosts/wheels"}
    assert host.run("python", "-c", "import importlib.util as u; print(u.find_spec('torch'))") == "None\n"
    start_head(host, cpus=2)
    yield host
    host.run("rm", "-rf", "/tmp/ray/session_latest/runtime_resources/pip")  # several GB


def test_a_runtime_environment_that_cannot_be_installed_gives_pips_reason(bare, project):
    (project / "env.yaml").write_text("pip: [numpy==0.0.1]")
    with panscan_submit(bare, project, "output.path=s3://jobs/never", "--runtime-env=env.yaml") as job:
        assert (job.wait(), "No matching distribution found for numpy==0.0.1" in job.stderr) == (1, True), job.stderr


def test_the_runtime_environment_runs_a_model_where_python_has_only_ray(bare, store, project, checkpoint):
    shutil.copytree(checkpoint("gemma3"), bare.disk / "model")
    settings = ["input.limit=2", "output.path=s3://jobs/bare", "model.name=/tmp/model", "generation.max_new_tokens=3"]
    settings += ["steps=[{name: caption, prompt: {user: Describe it.}}]", f"--runtime-env={ROOT}/jobs/runtime-env.yaml"]
    with panscan_submit(bare, project, *settings) as job:
        job.until(lambda: job.process.poll() is not None, 1800)
        assert (job.wait(), "2 of 2 row(s) done" in job.stderr) == (0, True), job.stderr
