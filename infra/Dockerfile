# One image for the head, the CPU workers and the GPU workers. PyTorch's wheels bring their own CUDA libraries.
#   docker build -f infra/Dockerfile -t panscan:0.1.0 .
FROM python:3.11-slim-bookworm

# KubeRay's health probes call wget, and Triton needs a C compiler to launch the GPU's attention kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/panscan
COPY pyproject.toml constraints.txt README.md ./
COPY pipeline pipeline
COPY stages stages
RUN pip install --no-cache-dir --constraint constraints.txt '.[cluster,heic,s3]' \
    && useradd --create-home --uid 1000 ray

ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/ray
