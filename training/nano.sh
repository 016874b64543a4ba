#!/usr/bin/env bash
# The data mix of lwt-nano. Usage: training/nano.sh DATA_FOLDER OUT_FOLDER
set -euo pipefail
# Keeps glibc from unmapping, and faulting in again, every large activation.
export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000

.venv/bin/python -m training.train --out "$2" \
  "$1"/{rasbt,facts_corpora}.jsonl.gz=5 \
  "$1"/facts_countries.jsonl.gz=4 \
  "$1"/{dolly,oasst1,self_instruct_human,strategyqa,wordnet}.jsonl.gz \
  "$1"/{nq_open,webquestions}.jsonl.gz=0.7 \
  "$1"/{chitchat,gsm8k}.jsonl.gz=0.4 \
  "$1"/fairytaleqa.jsonl.gz=0.2
