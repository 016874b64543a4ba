#!/bin/sh
# Streams a completion with curl.
curl --no-buffer --silent --show-error --fail-with-body \
  "${LWT_URL:-http://localhost:8000}/v1/completions" \
  -d '{"prompt": "What is the capital of France?", "stream": true}'
