FROM python:3.11-slim-bookworm

# rocm, cuda or cpu
ARG VARIANT=rocm

# libgomp runs the CPU kernels' threads. Triton compiles a C module when the server starts, against
# the Python headers of the base image. ROCm opens libnuma by the name that only -dev provides.
RUN case "$VARIANT" in \
        rocm) packages="gcc libc6-dev libnuma-dev" ;; \
        cuda) packages="gcc libc6-dev" ;; \
        cpu) packages="" ;; \
        *) echo "VARIANT must be rocm, cuda or cpu." >&2; exit 1 ;; \
    esac \
    && apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 $packages \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY constraints.txt ./
# The build is named in full, or pip could settle for PyPI's CUDA one. GPU builds bring their Triton.
RUN case "$VARIANT" in rocm) build=rocm7.2 ;; cuda) build=cu130 ;; cpu) build=cpu ;; esac \
    && pip install --no-cache-dir --constraint constraints.txt \
        --extra-index-url "https://download.pytorch.org/whl/$build" \
        "$(grep -o '^torch==[0-9.]*' constraints.txt)+$build"

COPY pyproject.toml README.md LICENSE ./
COPY engine engine
COPY server server
COPY clients/lwt_client clients/lwt_client
# [cluster] adds Ray and PostgreSQL's driver. KubeRay's probes call wget.
ARG EXTRAS=""
RUN pip install --no-cache-dir --constraint constraints.txt ".$EXTRAS" \
    && if [ -n "$EXTRAS" ]; then \
        apt-get update && apt-get install -y --no-install-recommends wget \
        && rm -rf /var/lib/apt/lists/*; \
    fi

# The folders are open to all so that any --user can write to new volumes.
COPY docker/lwt-entrypoint docker/lwt-healthcheck /usr/local/bin/
RUN chmod 755 /usr/local/bin/lwt-entrypoint /usr/local/bin/lwt-healthcheck \
    && useradd --uid 1000 --user-group --home-dir /cache --no-create-home lwt \
    && install -d -o lwt -g lwt -m 1777 /data /data/models /cache

# Libraries put their caches under HOME, and ask USER for the name that a --user id lacks.
ENV HOME=/cache \
    USER=lwt \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    HF_HOME=/data/huggingface \
    LWT_DATA_DIR=/data \
    LWT_HOST=0.0.0.0 \
    LWT_PORT=8000
WORKDIR /
EXPOSE 8000
# A first start compiles kernels.
HEALTHCHECK --start-period=5m --interval=10s --timeout=5s CMD ["lwt-healthcheck"]
ENTRYPOINT ["lwt-entrypoint"]
CMD ["serve"]
