# Three images: `export` writes a bundle into /cache, and `cuda` and `cpu` serve it. Only `export` holds torch.

# Any Debian-like image with Python 3.11 or later and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home --home-dir /tmp t5serve \
    && install --directory --owner t5serve --group t5serve /cache \
    && python3 -m venv /opt/t5serve
ENV PATH=/opt/t5serve/bin:$PATH \
    T5SERVE_CACHE_DIR=/cache/bundles
ENTRYPOINT ["t5serve"]


# The package with its native kernels, and the lists of what each image needs. The images install a list before the
# package, so that a change to the source leaves their large layers as they are.
FROM base AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel . \
    && test -f service/t5serve/runtime/kernels/operators-portable.so \
    && python docker/requirements.py /requirements


FROM base AS export
# Either can point pip to torch's CPU build, which saves several gigabytes. The export uses no GPU.
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
COPY --from=build /requirements/export /requirements
RUN pip install --no-cache-dir --constraint /requirements/constraints.txt --requirement /requirements/packages.txt
COPY --from=build /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
ENV HF_HOME=/cache/huggingface
USER 10001:10001
CMD ["export"]


FROM base AS server
ENV T5SERVE_HOST=0.0.0.0 \
    T5SERVE_PORT=8000
EXPOSE 8000
COPY docker/healthcheck.py /opt/t5serve/healthcheck.py
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python", "/opt/t5serve/healthcheck.py"]
CMD ["serve"]


# CUDA and cuDNN are packages that onnxruntime's wheel asks for, pinned in docker/nvidia.txt. The driver is the host's.
FROM server AS cuda
COPY --from=build /requirements/cuda /requirements
RUN pip install --no-cache-dir --constraint /requirements/constraints.txt --requirement /requirements/packages.txt \
    && ls -d /opt/t5serve/lib/python*/site-packages/nvidia/*/lib > /etc/ld.so.conf.d/t5serve.conf \
    && ldconfig
COPY --from=build /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV T5SERVE_DEVICE=cuda \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001


FROM server AS cpu
COPY --from=build /requirements/cpu /requirements
RUN pip install --no-cache-dir --constraint /requirements/constraints.txt --requirement /requirements/packages.txt
COPY --from=build /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
ENV T5SERVE_DEVICE=cpu
USER 10001:10001
