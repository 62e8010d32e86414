"""The engine that runs vLLM in its own process or actor."""

import os
import sys

# Set before any module of this package imports vLLM, which reports its usage by default.
# One engine never spans machines, so it needs no address but loopback. The user's own environment comes first.
_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"} | (
    {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
)
for _name, _value in _ENVIRONMENT.items():
    os.environ.setdefault(_name, _value)
