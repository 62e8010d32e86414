#!/bin/sh
# llama.cpp and Ollama from conda-forge, and SmolVLM converted for them. `transformers serve` is among the dev tools.
set -eu
here=$INFRA/servers

conda_forge() {
    [ -x "$here/$1/bin/$2" ] && return
    command -v micromamba >/dev/null || { echo "$0 needs micromamba, to install $1 from conda-forge" >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$here/$1" --channel conda-forge "$1=$3=cpu*"
}
conda_forge llama.cpp llama-server 9222
conda_forge ollama ollama 0.24.0

if [ ! "$here/models/converted" -nt tests/support/models/for_servers.py ]; then
    rm -rf "$here/models"
    python -m pip install --quiet --no-deps --upgrade --target "$here/python" gguf==0.19.0
    PYTHONPATH=$here/python python -m tests.support.models.for_servers "$here/models"
    touch "$here/models/converted"
fi
