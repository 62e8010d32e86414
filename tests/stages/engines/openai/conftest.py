import pytest

from tests.support.chat_server import ASK, KEY, PATH, is_trial, says
from tests.support.models.harness import Harness


@pytest.fixture
def ask(server, monkeypatch):
    """Answers rows through a route. The bodies that the server got for them go to `ask.bodies`."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def run(route, *rows, trial=None, **sections):
        def handle(handler):
            if is_trial(handler):
                return (trial or says())(handler)
            run.bodies.append(handler.body)
            return route(handler)

        run.bodies, server.routes[PATH] = [], handle
        model = {"engine": "openai", "base_url": f"{server.url}/v1/"} | sections.pop("model", {})
        run.harness = Harness("served", model_=model, **sections)
        return run.harness.answer([run.harness.record(row, str(n)) for n, row in enumerate(rows or [ASK])])

    return run
