"""The peer: llama.cpp's bare engine, with no HTTP or sampling, on one of our Mamba-2 folders."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import joblib
import llama_cpp
import numpy as np
from safetensors.numpy import load_file

from lwt_engine.diagnostics.timing import new_prompt
from lwt_engine.shared.configs.mamba2 import Mamba2Config
from lwt_engine.shared.configs.read import read_config
from lwt_engine.shared.files import WEIGHTS_FILE
from lwt_engine.shared.settings import WeightFormat

_TYPES = {"float16": gguf.GGMLQuantizationType.F16, "int8": gguf.GGMLQuantizationType.Q8_0}
_BATCH = 2048


def _tensors(folder: Path, config: Mamba2Config) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Under llama.cpp's names and in its shapes, and whether each is a matrix."""
    ours = {n: w.astype(np.float32) for n, w in load_file(folder / WEIGHTS_FILE).items()}
    yield "token_embd.weight", ours["backbone.embeddings.weight"], True
    yield "output_norm.weight", ours["backbone.norm_f.weight"], False
    for index in range(config.layers):
        at, block = f"backbone.layers.{index}.", f"blk.{index}."
        for side in ("in", "out"):
            yield f"{block}ssm_{side}.weight", ours[f"{at}mixer.{side}_proj.weight"], True
        for name, tensor in (
            ("attn_norm.weight", ours[at + "norm.weight"]),
            ("ssm_conv1d.weight", ours[at + "mixer.conv1d.weight"][:, 0]),
            ("ssm_conv1d.bias", ours[at + "mixer.conv1d.bias"]),
            ("ssm_dt.bias", ours[at + "mixer.dt_bias"]),
            ("ssm_a", -np.exp(ours[at + "mixer.A_log"])[:, None]),
            ("ssm_d", ours[at + "mixer.D"][:, None]),
            ("ssm_norm.weight", ours[at + "mixer.norm.weight"].reshape(config.groups, -1)),
        ):
            yield block + name, np.ascontiguousarray(tensor), False


def write_gguf(folder: Path, weights: WeightFormat) -> Path:
    config, path = read_config(folder), folder / f"{weights}.gguf"
    assert isinstance(config, Mamba2Config)
    writer = gguf.GGUFWriter(path, "mamba2")
    sizes = {
        "vocab_size": config.vocab_size,
        "context_length": 1 << 20,
        "block_count": config.layers,
        "embedding_length": config.dim,
        "feed_forward_length": 0,
        "attention.head_count": config.heads,
        "ssm.conv_kernel": config.conv_kernel,
        "ssm.inner_size": config.inner_dim,
        "ssm.state_size": config.state_size,
        "ssm.time_step_rank": config.heads,
        "ssm.group_count": config.groups,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"mamba2.{key}", size)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_tokenizer_model("none")
    for name, tensor, is_matrix in _tensors(folder, config):
        kind = _TYPES[weights] if is_matrix else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quants.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Llama:
    def __init__(self, path: Path) -> None:
        llama_cpp.llama_backend_init()
        parameters = llama_cpp.llama_model_default_params()
        # Not mapped from the file, so that its weights can lie in huge pages as ours do.
        parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self._model: Any = llama_cpp.llama_model_load_from_file(bytes(path), parameters)
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)

    def decode_rate(self, streams: int, steps: int) -> float:
        with self._context(streams) as context:
            # The first steps touch the states' memory and build the graph.
            for step in range(-2, steps):
                if step == 0:
                    started = time.perf_counter()
                tokens = new_prompt(self._vocab, streams)
                self._run(context, [(t, i, step + 2, True) for i, t in enumerate(tokens)])
            return streams * steps / (time.perf_counter() - started)

    def prefill_rate(self, length: int) -> float:
        with self._context(1) as context:
            self._read(context, new_prompt(self._vocab, min(length, 512)))
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
            prompt, started = new_prompt(self._vocab, length), time.perf_counter()
            self._read(context, prompt)
            return length / (time.perf_counter() - started)

    def logprobs_after(self, prompt: list[int]) -> list[float]:
        with self._context(1) as context:
            self._read(context, prompt)
            logits = np.array(llama_cpp.llama_get_logits_ith(context, -1)[: self._vocab])
        return list(logits - np.logaddexp.reduce(logits))

    @contextmanager
    def _context(self, streams: int) -> Iterator[Any]:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_seq_max, parameters.n_batch = streams, _BATCH
        parameters.n_ctx = max(_BATCH, 256 * streams)
        threads = joblib.cpu_count(only_physical_cores=True)
        parameters.n_threads = parameters.n_threads_batch = threads
        context: Any = llama_cpp.llama_init_from_model(self._model, parameters)
        yield context
        llama_cpp.llama_free(context)

    def _read(self, context: Any, prompt: list[int]) -> None:
        rows = [(token, 0, place, place == len(prompt) - 1) for place, token in enumerate(prompt)]
        for first in range(0, len(rows), _BATCH):
            self._run(context, rows[first : first + _BATCH])

    def _run(self, context: Any, rows: list[tuple[int, int, int, bool]]) -> None:
        """Each row is a token, its stream, its position and whether its logits are wanted."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.seq_id[i][0], batch.pos[i], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama.cpp could not decode a batch.")
        llama_cpp.llama_synchronize(context)
