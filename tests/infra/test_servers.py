"""Jobs of the openai engine on llama.cpp's server, Ollama and `transformers serve`, each with SmolVLM-256M."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from urllib.request import urlopen

import psutil
import pytest

from tests.support.command import invoke
from tests.support.jobs.echo import stored, write_jsonl
from tests.support.models.chats import PHOTOS, turn
from tests.support.processes import Watched

pytestmark = pytest.mark.slow

CAT, ASTRONAUT = ({"type": "image", "image": str(PHOTOS / f"{name}.jpg")} for name in ("cat", "astronaut"))
WHAT = "What is in this image?"
SCHEMA = {"type": "object", "properties": {"subject": {"enum": ["cat", "woman"]}}, "required": ["subject"]}
MODELFILE = '''TEMPLATE """<|im_start|>{{ range .Messages }}{{ if eq .Role "user" }}User{{ else }}Assistant{{ end }}: \
{{ .Content }}<end_of_utterance>
{{ end }}Assistant:"""
PARAMETER num_thread 1
'''


@contextmanager
def listening(command, port, path, **environment):
    with Watched(command, env=os.environ | environment, stdout=subprocess.DEVNULL) as server:

        def is_ready():
            with suppress(OSError), urlopen(f"http://127.0.0.1:{port}{path}"):
                return True

        server.until(is_ready)
        try:
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(psutil.NoSuchProcess):
                server.children.update(server.process.children(recursive=True))


@contextmanager
def llama_cpp(folder, scratch, port, sees, context):
    command = [folder / "llama.cpp/bin/llama-server", "--port", port, "--offline", "--no-ui", "--no-warmup"]
    command += ["--threads", 1, "--parallel", 1, "--ctx-size", context, "--model", folder / "models/text.gguf"]
    with listening(command + ["--mmproj", folder / "models/tower.gguf"] * sees, port, "/health") as url:
        yield url, "smolvlm"


@contextmanager
def ollama(folder, scratch, port, sees, context):
    program = folder / "ollama/bin/ollama"
    settings = {"HOME": str(scratch), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    sources = "".join(f"FROM {folder}/models/{name}.gguf\n" for name in ["text"] + ["tower"] * sees)
    (scratch / "Modelfile").write_text(sources + MODELFILE)
    with listening([program, "serve"], port, "/", OLLAMA_CONTEXT_LENGTH=str(context), **settings) as url:
        subprocess.run([program, "create", "smolvlm"], cwd=scratch, env=settings, check=True, capture_output=True)
        yield url, "smolvlm"


@contextmanager
def transformers(folder, scratch, port, sees, context):
    model = folder / "models" / ("vision" if sees else "text")
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["--device", "cpu", "--dtype", "float32", "--max-model-len", context]
    quiet = dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_TELEMETRY"], "1")
    with listening(command, port, "/health", **quiet) as url:
        yield url, str(model)


@contextmanager
def started(start, tools, tmp_path_factory, **settings):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with start(tools / "servers", tmp_path_factory.mktemp("server"), port, **settings) as (url, model):

        def run(chats, **generation):
            folder = tmp_path_factory.mktemp("job")
            rows = [{"id": name, "messages": chat} for name, chat in chats.items()]
            job = {
                "input": {"path": str(write_jsonl(folder / "rows.jsonl", rows))},
                "model": {"engine": "openai", "base_url": url, "name": model},
                "generation": {"max_new_tokens": 12} | generation,
                "resources": {"executor": "local", "concurrency": 1, "request_retries": 0, "outage_minutes": 0},
                "output": {"path": str(out := folder / "out")},
            }
            (folder / "job.yaml").write_text(json.dumps(job))
            ended = invoke("run", folder / "job.yaml")
            data, errors = (stored(out, part) if any(out.glob(f"{part}/*")) else {} for part in ("data", "errors"))
            print(ended.stderr)
            return SimpleNamespace(status=ended.returncode, said=ended.stderr, data=data, errors=errors)

        yield SimpleNamespace(run=run, kind=start)


def asking(*parts):
    return [turn("user", *parts)]


@pytest.fixture(scope="class", params=[llama_cpp, ollama, transformers])
def served(request, tools, tmp_path_factory):
    with started(request.param, tools, tmp_path_factory, **request.cls.SETTINGS) as server:
        yield server


class TestWithAVisionModel:
    SETTINGS: ClassVar = {"sees": True, "context": 1024}  # Ollama reckons 768 for an image, so one fits, and never two

    def test_each_reply_is_about_its_own_image(self, served):
        data = served.run({"cat": asking(CAT, WHAT), "woman": asking(ASTRONAUT, WHAT)}).data
        assert ["cat" in data[name]["response"] for name in ("cat", "woman")] == [True, False]

    @pytest.mark.parametrize("limit", [3, 32])
    def test_a_schema_is_kept_or_the_job_stops(self, served, limit):
        job = served.run({"cat": asking(CAT, WHAT)}, json_schema=SCHEMA, max_new_tokens=limit)
        if served.kind is transformers:
            assert (job.status, job.data, "did not enforce generation.json_schema" in job.said) == (2, {}, True)
        elif limit == 3:
            assert job.data["cat"]["finish_reason"] == "length"
        else:
            assert json.loads(job.data["cat"]["response"]) == {"subject": "cat"}

    def test_a_row_is_stored_only_if_the_model_got_all_of_its_images(self, served):
        chats = {
            "one": asking(CAT, WHAT),
            "two": asking(ASTRONAUT, CAT, WHAT),
            "earlier": [*asking(ASTRONAUT, WHAT), turn("assistant", "A woman."), *asking(CAT, WHAT)],
            "crowded": asking(CAT, "a " * 300),  # Ollama drops its image, though it tells of a context of 2,048
        }
        job = served.run(chats, max_new_tokens=1)
        lost = chats.keys() - {"one"} if served.kind is ollama else set()
        assert {name: row["error"] for name, row in job.errors.items()} == dict.fromkeys(lost, "too_long")
        assert job.data.keys() == chats.keys() - lost
        if not lost:
            assert job.data["two"]["prompt_tokens"] - job.data["one"]["prompt_tokens"] >= 16

    def test_a_stop_string_ends_the_reply(self, served):
        row = served.run({"cat": asking(CAT, WHAT)}, stop=["cat"]).data["cat"]
        assert (row["finish_reason"], "cat" in row["response"]) == ("stop", False)


class TestWithATextModel:
    SETTINGS: ClassVar = {"sees": False, "context": 256}

    def test_a_prompt_that_is_too_long_fails_its_row_alone(self, served):
        chats = {
            "short": asking("a " * 5),
            "fits": asking("a " * 200),
            "long": asking("a " * 300),
            "long chat": [*asking("a " * 300), turn("assistant", "Yes."), *asking("Why?")],
        }
        job = served.run(chats, max_new_tokens=1)
        assert job.data["fits"]["prompt_tokens"] - job.data["short"]["prompt_tokens"] == 195
        kind = "too_long" if served.kind is ollama else "http_400"
        failures = {name: (row["error"], row["retryable"]) for name, row in job.errors.items()}
        assert failures == dict.fromkeys(["long", "long chat"], (kind, False))

    def test_a_reply_that_outgrows_the_context_is_cut_off_or_fails(self, served):
        job = served.run({"story": asking("a " * 235 + "Write a long story.")}, max_new_tokens=24)
        if served.kind is ollama:  # it forgets half of the prompt, and writes on
            assert (job.data, job.errors["story"]["error"]) == ({}, "too_long")
        else:
            assert job.data["story"]["finish_reason"] == "length"

    def test_a_row_with_an_image_gets_no_result(self, served):
        job = served.run({"cat": asking(CAT, WHAT)})
        assert job.data == {}
        if served.kind is llama_cpp:
            assert "image input is not supported" in job.errors["cat"]["message"]
        else:
            assert (job.status, "drops images" in job.said) == (2, True)
