"""The image: on its own, and as the pods of the manifests, whose commands run as they are written."""

import json
import os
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
from tests.infra.kube.ray_cluster import RayCluster, manifest
from tests.support import servers
from tests.support.clusters import ROOT, wait_for
from tests.support.hub import Hub
from tests.support.jobs.echo import executors, stored
from tests.support.models import oracle
from tests.support.models.chats import PHOTOS, image, turn
from tests.support.stores import s3_server

pytestmark = pytest.mark.slow
TARGET = os.environ.get("TARGET")
ENTRYPOINT = manifest("jobs/rayjob.yaml")["spec"]["entrypoint"]
ON_THE_CPU = "resources.gpus_per_engine=0"


@pytest.fixture(scope="module")
def runtime(tools, tmp_path_factory):
    with Runtime(tools, tmp_path_factory.mktemp("containers"), f"panscan-{TARGET}" if TARGET else "panscan") as one:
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
    subprocess.run(["cp", "-r", "--no-preserve=mode", model, folder / "model"], check=True)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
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


class TestTheManifests:
    """The bucket is on moto's S3 server, and the model is a small random Gemma 3 on a mock of the Hub."""

    @pytest.fixture(scope="class")
    def api(self, tools, tmp_path_factory):
        with control_plane(tools, tmp_path_factory.mktemp("kubernetes")) as started:
            started.apply("jobs/nightly.yaml")
            yield started

    @pytest.fixture(scope="class")
    def bucket(self, api, checkpoint, runtime):
        with s3_server() as store, servers.serving() as hub:
            model = yaml.safe_load(api.get("configmap", "panscan-nightly")["data"]["job.yaml"])["model"]["name"]
            hub.routes = Hub(model, checkpoint("gemma3"), lambda handler, _, content: handler.wfile.write(content))
            variables = store.environment | {"HF_ENDPOINT": hub.url}
            folder = runtime.volume({"env": "".join(f"{name}={value}\n" for name, value in variables.items())})
            api.kubectl("create", "secret", "generic", "panscan-credentials", f"--from-env-file={folder}/env")
            with pytest.MonkeyPatch.context() as patch:
                for name, value in store.environment.items():
                    patch.setenv(name, value)
                files = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
                files.mkdir("my-bucket")
                yield files

    @pytest.fixture(scope="class")
    def cluster(self, api, bucket, runtime):
        cluster = RayCluster(api, runtime)
        nodes = [cluster.start_head(), cluster.start_worker("cpu")]
        yield cluster
        for node in nodes:
            node.stop()

    @staticmethod
    def add_photo(bucket, name):
        bucket.put_file(PHOTOS / name, f"my-bucket/photos/{name}")

    def test_the_ray_job_captions_the_bucket_and_the_schedule_then_does_only_the_new_photo(self, api, cluster, bucket):
        self.add_photo(bucket, "cat.jpg")
        submitter = cluster.submit(f"{ENTRYPOINT} {ON_THE_CPU}")
        assert submitter.wait() == 0, submitter.output
        (first,) = pq.read_table("my-bucket/captions/data", filesystem=bucket).to_pylist()
        assert "Describe this photo." in json.dumps(first["messages"], default=str)

        self.add_photo(bucket, "coffee.jpg")
        pod = api.start_job("panscan-nightly", "on-the-cpu")
        submitter = cluster.start_pod(pod, [*pod["spec"]["containers"][0]["command"], ON_THE_CPU])
        assert submitter.wait() == 0, submitter.output
        rows = pq.read_table("my-bucket/captions/data", filesystem=bucket).sort_by("id").to_pylist()
        assert (rows[0], [row["id"] for row in rows]) == (first, ["cat.jpg", "coffee.jpg"])

    @needs_kuberay
    def test_a_job_makes_the_autoscaler_ask_for_a_gpu_and_one_that_cannot_be_used_fails_it_for_good(
        self, api, cluster, bucket
    ):
        def gpu_replicas():
            assert submitter.process.poll() is None, submitter.output
            groups = api.get("raycluster", cluster.name)["spec"]["workerGroupSpecs"]
            return next(group["replicas"] for group in groups if group["groupName"] == "gpu")

        api.install_kuberay_crds()
        api.apply("infra/raycluster.yaml")
        autoscaler = cluster.start_autoscaler()
        self.add_photo(bucket, "rocket.jpg")
        submitter = cluster.start_pod(pod := api.start_job("panscan-nightly", "on-a-gpu"))
        assert wait_for(gpu_replicas, 240, lambda: autoscaler.output + submitter.output) == 1
        worker = cluster.start_worker("gpu")  # whose GPU is only a number
        status = submitter.wait()
        worker.stop(), autoscaler.stop()
        assert "libcuda.so.1, was not found" in submitter.output, submitter.output
        api.end_pod(pod, status)
        assert wait_for(lambda: api.outcome("on-a-gpu")) == "PodFailurePolicy"
