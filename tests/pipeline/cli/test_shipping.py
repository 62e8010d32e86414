"""What `panscan submit` uploads is enough for the job, away from the user's folders."""

import asyncio
import json
import pickle
import shutil
import subprocess
import sys

import pytest
from ray.job_submission import JobInfo, JobStatus

from pipeline.cli.shipping import ship
from pipeline.cli.submit import _follow, _portable
from pipeline.config.loading import load_config
from stages.core.user_code import UserCode

FILES = {
    "project/top.py": "import near, words.short\ndef f(): return near.X + words.short.X",
    "project/near.py": "import far\nX = far.X",
    "project/far.py": "X = 'far'",
    "project/words/short.py": "X = 'short'",
    "project/pack/__init__.py": "",
    "project/pack/inner.py": "from . import other\ndef f():\n    import near\n    return other.X + near.X",
    "project/pack/other.py": "X = 'other'",
    "project/steps/own.py": "from beside import X\ndef f(): return X",
    "project/steps/beside.py": "X = 'beside'",
    "project/unused.py": "",
    "elsewhere/out.py": "from tools.deep import X\ndef f(): return X",
    "elsewhere/tools/__init__.py": "",
    "elsewhere/tools/deep.py": "X = 'deep'",
}
CALL = """
import asyncio
import json, sys
from stages.core.user_code import UserCode
code = UserCode.find(sys.argv[1], "function")
print(json.dumps([code.load()(), code.digests]))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "project"


def shipped(folder, *settings):
    config = load_config(["input.path=rows.jsonl", "output.path=/out", *settings])
    ship(config, portable := _portable(config), folder)
    return portable


def call(spec, folder):
    return json.loads(subprocess.check_output([sys.executable, "-c", CALL, spec], cwd=folder))


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        ("top.py:f", "farshort"),
        ("top:f", "farshort"),
        ("pack.inner:f", "otherfar"),
        ("steps/own.py:f", "beside"),
        ("../elsewhere/out.py:f", "deep"),
    ],
)
def test_a_function_goes_with_the_modules_that_it_imports_and_keeps_its_digests(project, tmp_path, spec, value):
    digests = call(spec, project)[1]
    (step,) = shipped(tmp_path / "job", f"steps=[{{name: a, function: '{spec}'}}]")["steps"]
    for folder in ("project", "elsewhere"):
        shutil.rmtree(tmp_path / folder)
    assert call(step["function"], tmp_path / "job") == [value, digests]
    assert not (tmp_path / "job/unused.py").exists()


def test_a_module_that_only_the_cluster_has_is_left_to_it(project, tmp_path):
    settings = shipped(tmp_path / "job", "model.name=m", "input.transform=theirs.rows:f")
    assert settings["input"]["transform"] == "theirs.rows:f"
    assert {path.name for path in (tmp_path / "job").iterdir()} == {"pipeline", "stages"}


def test_every_local_model_and_adapter_is_named_by_its_absolute_path(project, tmp_path):
    steps = "steps=[{name: a, model: words}, {name: b, model: {adapter: steps}}, {name: c, model: org/hub}]"
    settings = shipped(tmp_path / "job", "model={name: pack, adapter: words}", steps)
    assert [settings["model"], *(step["model"] for step in settings["steps"])] == [
        {"name": f"{project}/pack", "adapter": f"{project}/words"},
        {"name": f"{project}/words"},
        {"adapter": f"{project}/steps"},
        {"name": "org/hub"},
    ]


def test_a_node_that_has_none_of_the_users_files_runs_what_the_driver_read(project, tmp_path):
    code = pickle.dumps(UserCode.find("top.py:f", "function"))
    shutil.rmtree(project)
    node = [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer).load()())"]
    assert subprocess.check_output(node, input=code, cwd=tmp_path) == b"farshort\n"


def test_a_job_is_followed_to_its_end_though_its_log_falls_silent(monkeypatch, capsys):
    class Client:
        async def tail_job_logs(self, _):
            yield "first line\n"
            await asyncio.Future()

        def get_job_info(self, _):
            return JobInfo(JobStatus.FAILED, "", driver_exit_code=2)

    monkeypatch.setattr("pipeline.cli.submit._LAST_LINES_SECONDS", 0.05)
    assert asyncio.run(_follow(Client(), "job")) == 2
    assert capsys.readouterr().err.startswith("first line\nNote: the job has ended")
