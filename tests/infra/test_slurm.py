"""jobs/slurm.sh under a real slurmctld, with two nodes that share a folder and nothing else."""

import json
import os
import shutil
import time
from collections import Counter

import pyarrow.parquet as pq
import pytest

from tests.infra.hosts import Network
from tests.support.clusters import wait_for
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

ROWS, FREE = 1280, 64  # a test may hold all but the first rows, and those are more than one engine takes
# As on many clusters, a job that asks for no memory gets little, and is killed if it takes more.
CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/tmp/state
SlurmdSpoolDir=/tmp/spool
AuthInfo=cred_expire=5
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=OverMemoryKill
JobAcctGatherFrequency=5
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node[1-2] CPUs=2 RealMemory=16000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""
RECIPE = f"""
import asyncio, os, pathlib, socket

async def held():
    pathlib.Path("seen-" + socket.gethostname()).touch()
    while os.path.exists("hold-" + os.environ.get("SLURM_ARRAY_TASK_ID", "all")):
        await asyncio.sleep(0.2)

class Where:
    gate = None

    async def __call__(self, row):
        if row["n"] >= {FREE}:
            self.gate = self.gate or asyncio.create_task(held())
            await self.gate
        restarts, gpus = int(os.environ.get("SLURM_RESTART_COUNT", 0)), os.environ.get("CUDA_VISIBLE_DEVICES")
        return dict(node=socket.gethostname(), restarts=restarts, gpus=gpus)
"""
JOB = "{input: {path: rows.jsonl}, steps: [{name: where, function: 'recipe.py:Where'}]}"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, shared):
    (shared / "slurm.conf").write_text(CONFIG)
    (shared / "gres.conf").write_text("Name=gpu File=/dev/null\n")
    (shared / "munge.key").write_bytes(os.urandom(128))
    for package in ("pipeline", "stages"):
        shutil.copytree(ROOT / package, shared / "code" / package)
    shutil.copy(ROOT / "jobs/slurm.sh", shared)
    environment = {"SLURM_CONF": f"{shared}/slurm.conf", "PYTHONPATH": f"{shared}/code"}
    with Network(tmp_path_factory.mktemp("disks"), ["login", "node1", "node2"], [shared], environment) as started:
        for host in started.values():
            host.run("mkdir", "/run/munge", "/tmp/state", "/tmp/spool")
            files = [f"--key-file={shared}/munge.key", "--seed-file=/tmp/seed"]
            host.start("munged", "--foreground", "--force", *files, until="work threads")
            daemon = "slurmctld" if host.name == "login" else "slurmd"
            host.start(daemon, "-D", until="Running as primary" if host.name == "login" else "slurmd started")
        yield started


class Project:
    """A user's folder on the shared disk, and SLURM's commands as typed there."""

    def __init__(self, login, folder):
        self._login, self.folder = login, folder
        folder.mkdir()
        (folder / "rows.jsonl").write_text("".join(json.dumps({"id": f"r{n}", "n": n}) + "\n" for n in range(ROWS)))
        (folder / "recipe.py").write_text(RECIPE)
        (folder / "job.yaml").write_text(JOB)

    def __call__(self, command):
        return self._login.run("bash", "-c", f"cd {self.folder} && {command}").strip()

    def log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("slurm-*.out")))

    def state(self, job):
        return self(f"squeue --noheader --states=all --jobs={job} --Format=State,RestartCnt").split()

    def wait(self, condition):
        wait_for(lambda: time.sleep(1) or condition(), 240, self.log)

    def end(self, job):
        """Its last state, and how often it was requeued."""
        self.wait(lambda: not self(f"squeue --noheader --jobs={job}"))
        return self.state(job)

    def rows(self, output):
        parts = self.folder.glob(f"{output}/where/data/*.parquet")
        rows = [row for part in parts for row in pq.read_table(part, columns=["id", "response"]).to_pylist()]
        return [json.loads(row["response"]) | {"id": row["id"]} for row in rows]

    def run_out_of_time(self, job):
        """SLURM sends its warning at its next look at the limits, since three minutes are no longer left."""
        self(f"scontrol update JobId={job} TimeLimit=3")
        self.wait(lambda: self.state(job)[1] != "0" or not self(f"squeue --noheader --jobs={job}"))
        self(f"scontrol update JobId={job} TimeLimit=60")


@pytest.fixture
def project(hosts, shared, request):
    yield (made := Project(hosts["login"], shared / request.node.name[:24]))
    made("scancel --me")


def each_once(rows):
    return Counter(row["id"] for row in rows) == {f"r{n}": 1 for n in range(ROWS)}


def test_a_job_works_on_both_nodes_and_leaves_no_process(hosts, project):
    """SLURM hands out a stand-in for a GPU, which Ray cannot count by itself."""
    (hold := project.folder / "hold-all").touch()
    settings = "job.yaml output.path=out steps.where.resources='{gpus_per_engine: 1, engine_actors: 2}'"
    counted = """RAY_OVERRIDE_RESOURCES='{"GPU": 1}'"""
    job = project(f"{counted} sbatch --parsable --nodes=2 --gpus-per-node=1 ../slurm.sh {settings}")
    project.wait(lambda: len(list(project.folder.glob("seen-*"))) == 2)
    hold.unlink()
    assert project.end(job) == ["COMPLETED", "0"], project.log()
    assert each_once(rows := project.rows("out"))
    assert {(row["node"], row["gpus"]) for row in rows} == {("node1", "0"), ("node2", "0")}
    assert "ray" not in hosts["node1"].processes() + hosts["node2"].processes()


def test_a_job_that_runs_out_of_time_resumes_and_does_not_overwrite_its_own_rows(project):
    (hold := project.folder / "hold-all").touch()
    job = project("sbatch --parsable ../slurm.sh job.yaml output.path=out --overwrite")
    project.wait(lambda: project.rows("out"))
    project.run_out_of_time(job)
    hold.unlink()
    assert project.end(job) == ["COMPLETED", "1"], project.log()
    assert each_once(rows := project.rows("out"))
    assert Counter(row["restarts"] for row in rows) == {0: FREE, 1: ROWS - FREE}


def test_an_arrays_last_task_requeues_itself_alone_and_the_parts_read_as_one(project):
    """The last task has the id of the whole array."""
    (hold := project.folder / "hold-1").touch()
    job = project("PANSCAN_OUTPUT=out sbatch --parsable --array=0-1 ../slurm.sh job.yaml")
    project.wait(lambda: project.rows("out/1"))
    project.run_out_of_time(f"{job}_1")
    hold.unlink()
    assert [project.end(f"{job}_{task}") for task in (1, 0)] == [["COMPLETED", "1"], ["COMPLETED", "0"]], project.log()
    project("panscan export out all.parquet")
    assert each_once(pq.read_table(project.folder / "all.parquet").to_pylist())


def test_a_run_that_is_refused_fails_the_job_with_its_status(project):
    job = project("sbatch --parsable ../slurm.sh job.yaml output.path=out input.path=gone.jsonl")
    assert project.end(job) == ["FAILED", "0"], project.log()
    assert "ExitCode=2:0" in project(f"scontrol show job {job}")


def test_a_ray_that_cannot_start_fails_the_job(project):
    job = project("RAY_OVERRIDE_RESOURCES=not-json sbatch --parsable ../slurm.sh job.yaml output.path=out")
    assert (project.end(job), "Ray did not start" in project.log()) == (["FAILED", "0"], True), project.log()
