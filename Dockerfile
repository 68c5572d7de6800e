# docker run -d --gpus all --pid host --uts host -v gpumond:/logs gpumond
# For Prometheus, add -p 9400:9400 -e GPUMOND_PROMETHEUS=0.0.0.0:9400
# Any base with Python 3.10 or later, venv, useradd and find will do.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
COPY pyproject.toml README.md /source/
COPY gpumond /source/gpumond
RUN python3 -m venv /opt/gpumond && /opt/gpumond/bin/pip install --no-cache-dir /source

FROM ${BASE_IMAGE}
COPY --from=build /opt/gpumond /opt/gpumond
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin gpumond \
    && install -d -o gpumond -g gpumond /logs
# The NVIDIA runtime mounts NVML and nvidia-smi for "utility". Nothing of CUDA is needed.
ENV PATH=/opt/gpumond/bin:$PATH \
    GPUMOND_LOGDIR=/logs \
    NVIDIA_DRIVER_CAPABILITIES=utility
USER 10001
VOLUME /logs
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s \
    CMD ["python", "-m", "gpumond.daemon.health"]
ENTRYPOINT ["gpumond"]
CMD ["start"]
