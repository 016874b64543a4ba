# `docker compose up` serves on an AMD GPU; LWT_VARIANT=cuda or cpu picks another image.
# The entry point and the health check are the image's. See docs/deployment.md.
services:
  lwt:
    extends:
      file: docker/variants.yaml
      service: ${LWT_VARIANT:-rocm}
    image: lwt-server:${LWT_VARIANT:-rocm}
    pull_policy: build
    build:
      context: .
      dockerfile: docker/Dockerfile
      args:
        VARIANT: ${LWT_VARIANT:-rocm}
    command: [serve]
    # A name with no value is taken from the shell or .env, and is otherwise absent, not empty.
    environment:
      LWT_MODELS:
      # The container listens on all of its addresses, but only loopback is published.
      LWT_ALLOW_UNAUTHENTICATED: "1"
      LWT_ALLOW_HOST:
      LWT_ALLOW_ORIGIN:
      LWT_API_KEYS:
      # Empty, which the server takes as unset, unless the host has such a file.
      LWT_API_KEYS_FILE: "${LWT_API_KEYS_FILE:+/run/secrets/api-keys}"
      LWT_DRAIN_SECONDS:
      LWT_CACHE_GPU:
      LWT_CACHE_MEMORY:
      LWT_CACHE_DISK:
      LWT_CHAT_TEMPLATE:
      LWT_GRAPHS:
      LWT_MAX_TOKENS:
      LWT_POOL_MEMORY:
      LWT_RESPONSE_DISK:
      LWT_SERVED_MODEL_NAME:
      LWT_SLOTS:
      LWT_THREADS:
      LWT_WEIGHTS:
      HF_ENDPOINT:
      HF_HUB_OFFLINE:
      HF_TOKEN:
    secrets: [api-keys]
    ports:
      # Loopback only: there may be no API key.
      - "127.0.0.1:${LWT_PORT:-8000}:8000"
    volumes:
      - data:/data
      # A volume, or else the host's folder, read-only.
      - ${LWT_MODELS_DIR:-models}:/data/models${LWT_MODELS_DIR:+:ro}
      - kernels:/cache
    # Reaps the compilers that a dead engine leaves behind.
    init: true
    restart: unless-stopped
    stop_grace_period: 1m

secrets:
  api-keys:
    # Compose needs some file here. The example holds no key, and is not read.
    file: ${LWT_API_KEYS_FILE:-./docker/api-keys.example.toml}

volumes:
  data:
  models:
  kernels:
