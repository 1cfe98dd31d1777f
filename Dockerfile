# On a GPU, Triton compiles its launchers at run time, against Python's headers, and DeepSpeed
# builds its operators with nvcc, which must have the major version of PyTorch's CUDA.
# For CPUs alone, `--build-arg BASE=ubuntu:24.04` leaves the toolkit out.
ARG BASE=nvidia/cuda:13.2.2-devel-ubuntu24.04
FROM ${BASE}

# wget is for the probes that KubeRay injects, and fuser (psmisc) for the RayJob's preStop hook.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates g++ psmisc python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home seesay \
    && install --directory --owner seesay /data

WORKDIR /app
ENV PATH=/app/.venv/bin:$PATH:/opt/uv/bin UV_PYTHON_INSTALL_DIR=/opt/python

# The dependencies have a layer of their own, which a change to the code leaves alone.
# uv fetches the Python of .python-version, with its headers.
COPY .python-version pyproject.toml uv.lock ./
RUN python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv \
    && uv sync --locked --no-dev --no-cache --compile-bytecode --no-install-project
COPY . .
RUN uv sync --locked --no-dev --no-cache --compile-bytecode --no-editable

# The CUDA image asks for all of a node's GPUs. With `void`, a container gets only those it is given.
ENV NVIDIA_VISIBLE_DEVICES=void HF_HOME=/data/huggingface RAY_USAGE_STATS_ENABLED=0
# Compilers keep their caches in the home folder.
USER 10001
WORKDIR /home/seesay
ENTRYPOINT ["seesay"]
