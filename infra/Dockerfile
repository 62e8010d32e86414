# One image for the head, the CPU workers and the GPU workers. PyTorch's wheels bring their own CUDA libraries.
#   docker build -f infra/Dockerfile -t panscan:0.2.0 .
#   docker build -f infra/Dockerfile -t panscan:0.2.0-vllm --target vllm .
FROM python:3.11-slim-bookworm AS base

# KubeRay's health probes call wget, and Triton needs a C compiler to launch the GPU's attention kernel.
# The fonts stand in for those that a PDF does not embed.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    fonts-liberation fonts-noto-core fonts-noto-cjk && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/panscan
COPY pyproject.toml constraints.txt README.md ./
COPY panscan panscan
COPY pipeline pipeline
COPY stages stages
RUN useradd --create-home --uid 1000 ray

# GKE mounts the driver under /usr/local/nvidia, and tells the loader nothing of it.
ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

FROM base AS vllm
# torch.compile needs a C++ compiler too. vLLM pins its own torch and transformers, so constraints.txt does not apply.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir '.[cluster,heic,s3,vllm]'
USER 1000
WORKDIR /home/ray

FROM base
RUN pip install --no-cache-dir --constraint constraints.txt '.[cluster,delta,heic,hub,lora,s3]'
USER 1000
WORKDIR /home/ray
