# Two images, built from the repository's root. docs/deploy.md says how to run them.
#   docker build -f docker/Dockerfile --target bootstrap -t distro-swarm:bootstrap .
#   docker build -f docker/Dockerfile --target peer -t distro-swarm:peer .
# The ignored rule DL3013 wants pins: the versions come from pyproject.toml and the build arguments.
ARG BUILDER_IMAGE=mambaorg/micromamba:2
ARG BASE_IMAGE=debian:12-slim

FROM ${BUILDER_IMAGE} AS builder
# The stages that build are not shipped.
# hadolint ignore=DL3002
USER 0
ENV PATH=/opt/distro-swarm/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /source

# conda-forge has a PyTorch with neither CUDA nor MKL, a fraction of the usual size.
FROM builder AS cpu-build
RUN micromamba create --yes --quiet --prefix /opt/distro-swarm --channel conda-forge \
        python=3.12 pip nomkl "pytorch[version='>=2.6,<2.16',build=cpu_generic*]" \
    && micromamba clean --all --yes --quiet \
    && rm -rf /opt/distro-swarm/include /opt/distro-swarm/share/doc /opt/distro-swarm/share/man
COPY . .
ARG EXTRAS=""
# hadolint ignore=DL3013
RUN pip install ".${EXTRAS:+[$EXTRAS]}"

# PyTorch's wheels bring the CUDA libraries, and the container runtime brings the driver.
FROM builder AS cuda-build
ARG TORCH_VERSION=2.*
ARG TORCH_INDEX=""
# hadolint ignore=DL3013
RUN micromamba create --yes --quiet --prefix /opt/distro-swarm --channel conda-forge python=3.12 pip \
    && pip install "torch==${TORCH_VERSION},<2.16" ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}
COPY . .
ARG EXTRAS=hf
# hadolint ignore=DL3013
RUN pip install ".${EXTRAS:+[$EXTRAS]}"

FROM ${BASE_IMAGE} AS node
# Without the base image's UTC, --hours asks for a time zone. TZDIR has the zones that TZ may name.
RUN useradd --uid 10001 --no-log-init --create-home --home-dir /data distro && rm -f /etc/localtime
COPY docker/ask_node.py /opt/ask_node.py
ENV PATH=/opt/distro-swarm/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    TZDIR=/opt/distro-swarm/share/zoneinfo \
    DISTRO_HOME=/data/home \
    DISTRO_LISTEN=0.0.0.0:31337
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 31337
# The dashboard answers from the node's own event loop, so an answer shows that the node is running.
HEALTHCHECK --interval=15s --timeout=10s --start-period=10m CMD ["python", "-I", "/opt/ask_node.py"]

FROM node AS bootstrap
COPY --from=cpu-build /opt/distro-swarm /opt/distro-swarm
ENV DISTRO_DASHBOARD=0.0.0.0:8337
EXPOSE 8337
ENTRYPOINT ["distro-bootstrap"]
CMD ["host"]

FROM node AS peer
COPY --from=cuda-build /opt/distro-swarm /opt/distro-swarm
ENV DISTRO_DASHBOARD=127.0.0.1:8337 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["distro-peer"]
CMD ["join"]
