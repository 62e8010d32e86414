"""The settings that the embedded Ray is started with. Ray itself is a mock here, so a wrong one sends nothing."""

import os
from pathlib import Path

from pipeline.execute.ray import cluster


def test_the_embedded_ray_is_told_to_contact_nobody_and_to_attach_to_nothing(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    import ray

    seen = {}

    def init(**settings):
        bootstrap = Path(os.environ["HOME"], "ray_bootstrap_config.yaml").read_text()
        seen.update(settings, environment=dict(os.environ), bootstrap=bootstrap)

    monkeypatch.setattr(ray, "init", init)
    before = dict(os.environ)
    with cluster.connected():
        assert os.environ["HOME"] == before["HOME"]
    assert dict(os.environ) == before

    environment = seen["environment"]
    assert (seen["address"], seen["include_dashboard"], seen["bootstrap"]) == ("local", False, "{}")
    assert environment["RAY_USAGE_STATS_ENABLED"] == environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert environment["RAY_USAGE_STATS_REPORT_URL"] == "disabled://"
    assert len(environment["RAY_AUTH_TOKEN"]) >= 32
    assert seen["runtime_env"] == {"env_vars": {"HOME": before["HOME"]}}
    assert environment["HOME"] != before["HOME"]
    assert not Path(environment["HOME"]).exists()
