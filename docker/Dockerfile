FROM python:3.12-slim

# libgomp runs the kernels' threads.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY constraints.txt .
RUN pip install --no-cache-dir --constraint constraints.txt \
    --index-url https://download.pytorch.org/whl/cpu --no-deps torch
COPY pyproject.toml README.md LICENSE ./
COPY engine engine
COPY server server
RUN pip install --no-cache-dir --constraint constraints.txt .

RUN useradd --create-home lwt && install -d -o lwt /data
USER lwt
ENV LWT_HOST=0.0.0.0 LWT_DATA_DIR=/data NUMBA_CACHE_DIR=/data/kernels
EXPOSE 8000
HEALTHCHECK --start-period=90s CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["lwt", "serve"]
