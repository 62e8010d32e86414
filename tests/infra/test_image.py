"""The image: on its own, and as the pods of the manifests, whose commands run as they are written."""

import subprocess

import pyarrow.parquet as pq
import pytest
import s3fs
import yaml
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfgen.canvas import Canvas

from tests.infra.kube.api import control_plane, needs_kuberay
from tests.infra.kube.containers import Runtime
from tests.infra.kube.ray_cluster import RayCluster, groups_of, manifest
from tests.support.clusters import ROOT, wait_for
from tests.support.hub import Hub
from tests.support.jobs.echo import executors, stored
from tests.support.models import oracle
from tests.support.models.chats import PHOTOS, image, turn
from tests.support.stores import s3_server

pytestmark = pytest.mark.slow
ENTRYPOINT = manifest("jobs/rayjob.yaml")["spec"]["entrypoint"]
ON_THE_CPU = "resources.gpus_per_engine=0"


@pytest.fixture
def runtime(tools, tmp_path_factory):
    with Runtime(tools, tmp_path_factory.mktemp("containers")) as one:
        yield one


def test_the_image_holds_every_file_of_the_packages_as_it_is_here(runtime):
    listed = subprocess.check_output(["git", "ls-files", "panscan", "pipeline", "stages"], cwd=ROOT, text=True)
    sums = runtime.volume({"sums": subprocess.check_output(["sha256sum", *listed.split()], cwd=ROOT, text=True)})
    packages = "python -c 'import panscan; print(panscan.__path__[0])'"
    runtime.run(["sh", "-ec", f"cd $({packages})/..; sha256sum --quiet --check /sums/sums"], mounts={"/sums": sums})


def test_it_runs_as_a_user_who_is_not_root_and_keeps_none_of_the_builds_pip_settings(runtime):
    script = "id -u; echo $HOME; test -w . && test ! -w /usr/local/bin && pip config list"
    assert runtime.run(["sh", "-ec", script]).split() == ["1000", "/home/ray"]


def test_its_packages_agree_and_its_ray_is_the_clusters(runtime):
    version = manifest("infra/raycluster.yaml")["spec"]["rayVersion"]
    assert f"version {version}\n" in runtime.run(["bash", "-elc", "pip check; ray --version; wget --version"])


def test_it_can_compile_a_python_extension_as_triton_does(runtime):
    headers = """python -c 'import sysconfig; print(sysconfig.get_path("include"))'"""
    runtime.run(["sh", "-ec", f"echo '#include <Python.h>' | gcc -shared -fPIC -I$({headers}) -x c - -o launcher.so"])


@pytest.mark.parametrize("executor", ["local", "ray"])
def test_a_job_gives_the_models_own_tokens_for_a_photo_and_draws_a_pdf_that_lacks_its_font(
    runtime, checkpoint, executor
):
    folder, model = runtime.volume(), checkpoint("gemma3")
    subprocess.run(["cp", "-r", "--no-preserve=mode", model, folder / "model"], check=True)  # which only root may read
    registerFont(UnicodeCIDFont("STSong-Light"))
    page = Canvas(str(folder / "page.pdf"), pagesize=(100, 100), initialFontName="STSong-Light")
    page.drawString(10, 50, "你好")
    page.save()
    job = ["panscan", "run", "input.path=[/photos/cat.jpg, /job/page.pdf]", "prompt.user=what is this"]
    job += ["model.name=/job/model", "generation.max_new_tokens=5", "output.path=/job/out", "output.token_ids=true"]
    log = runtime.run([*job, f"resources.executor={executor}"], mounts={"/job": folder, "/photos": PHOTOS})
    rows = stored(folder / "out")
    assert (len(rows), executors(folder / "out")) == (2, [executor]), log
    (photo,) = (row for name, row in rows.items() if "cat" in name)
    chat = [turn("user", image(str(PHOTOS / "cat.jpg")), "what is this")]
    assert photo["completion_token_ids"] == oracle.completion(model, oracle.inputs(model, chat), 5)


@pytest.fixture
def api(tools, tmp_path):
    with control_plane(tools, tmp_path) as started:
        started.apply("jobs/nightly.yaml")
        yield started


@pytest.fixture
def bucket(api, checkpoint, server, monkeypatch, tmp_path):
    """The manifests' bucket is on moto's S3 server, and their model is a small random Gemma 3 on a mock of the Hub."""
    model = yaml.safe_load(api.get("configmap", "panscan-nightly")["data"]["job.yaml"])["model"]["name"]
    server.routes = Hub(model, checkpoint("gemma3"), lambda handler, _, content: handler.wfile.write(content))
    with s3_server() as store:
        variables = store.environment | {"HF_ENDPOINT": server.url}
        (tmp_path / "credentials.env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        api.kubectl("create", "secret", "generic", "panscan-credentials", f"--from-env-file={tmp_path}/credentials.env")
        for name, value in store.environment.items():
            monkeypatch.setenv(name, value)
        files = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        files.mkdir("my-bucket")
        files.put_file(PHOTOS / "cat.jpg", "my-bucket/photos/cat.jpg")
        yield files
        files.rm("my-bucket", recursive=True)  # moto keeps it in this process


def test_the_ray_job_captions_the_bucket_and_the_schedule_awaits_the_head_and_does_only_the_new_photo(
    api, bucket, runtime
):
    cluster, nightly = RayCluster(api, runtime), api.start_job("panscan-nightly", "tonight")
    waiter = cluster.start_container(nightly, "initContainers")
    wait_for(lambda: "refused" in waiter.output, explain=lambda: waiter.output)
    cluster.start_head()
    cluster.start_worker("cpu")
    assert waiter.wait() == 0, waiter.output

    submitter = cluster.submit(f"{ENTRYPOINT} {ON_THE_CPU}")
    assert submitter.wait() == 0, submitter.output
    (first,) = pq.read_table("my-bucket/captions/data", filesystem=bucket).to_pylist()
    assert "Describe this photo." in str(first["messages"])

    bucket.put_file(PHOTOS / "coffee.jpg", "my-bucket/photos/coffee.jpg")
    submitter = cluster.start_container(nightly, command=[*nightly["spec"]["containers"][0]["command"], ON_THE_CPU])
    assert submitter.wait() == 0, submitter.output
    rows = pq.read_table("my-bucket/captions/data", filesystem=bucket).sort_by("id").to_pylist()
    assert (rows[0], [row["id"] for row in rows]) == (first, ["cat.jpg", "coffee.jpg"])


@needs_kuberay
def test_the_schedule_makes_the_autoscaler_ask_for_a_gpu_and_one_that_cannot_be_used_ends_it_for_good(
    api, bucket, runtime
):
    def gpu_replicas():
        assert submitter.process.poll() is None, submitter.output
        return groups_of(api.get("raycluster", cluster.name))["gpu"]["replicas"]

    api.install_kuberay_crds()
    api.apply("infra/raycluster.yaml")
    cluster, nightly = RayCluster(api, runtime), api.start_job("panscan-nightly", "tonight")
    cluster.start_head()
    cluster.start_worker("cpu")
    autoscaler, submitter = cluster.start_autoscaler(), cluster.start_container(nightly)
    assert wait_for(gpu_replicas, 240, lambda: autoscaler.output + submitter.output) == 1
    cluster.start_worker("gpu")  # whose GPU is only a number
    api.end_pod(nightly, submitter.wait())
    assert "libcuda.so.1, was not found" in submitter.output, submitter.output
    assert wait_for(lambda: api.outcome("tonight")) == "PodFailurePolicy"
