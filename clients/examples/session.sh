#!/bin/sh
# Two turns on one session. The second reply's usage shows what was not read again.
set -e
post() {
  curl --silent --show-error --fail-with-body "${LWT_URL:-http://localhost:8000}$1" -d "$2"
  echo
}
id="example-$(date +%s)-$$"
post /v1/sessions '{"id": "'"$id"'"}'
post /v1/completions '{"session": "'"$id"'", "prompt": "What is the capital of France?"}'
post /v1/completions '{"session": "'"$id"'", "prompt": "What is the capital of Japan?"}'
