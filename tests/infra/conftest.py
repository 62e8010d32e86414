import os
import socket
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def tools():
    """The folder that the scripts in install/ fill. No server is started where it could reach another machine."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("these tests need a network namespace of their own: run them with make test-infra", 2)
    return Path(os.environ["INFRA"])
