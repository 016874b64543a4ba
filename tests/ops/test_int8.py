"""Weights in 8 bits."""

import math
from importlib.resources import files
from statistics import mean

import httpx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.launch import running_server
from lwt_engine.devices.backends import gpu_backend
from lwt_engine.diagnostics.calls import Rows, Weight, call_op
from lwt_engine.diagnostics.whole_model import check_engine
from lwt_engine.engine import Engine
from lwt_engine.messages import Request
from lwt_engine.models.checkpoint import fingerprint, load_model
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.cpu.integers import ROW_PEAK
from lwt_engine.ops.interface import Experts, Norm
from lwt_engine.ops.quantization import BLOCK, dequantize, quantize
from lwt_engine.ops.reference import ReferenceOps
from lwt_server.catalog.locate import EMBEDDED
from tests.helpers.interpreter import some_gpu
from tests.helpers.op_cases import SPARE, noise, row_counts, sizes
from tests.helpers.support import complete, encode

pytestmark = pytest.mark.usefixtures("poisoned_buffers")

REFERENCE = ReferenceOps(weight_format=torch.int8)


@pytest.fixture(scope="module")
def server_of_int8():
    flags = "--weights", "int8", "--device", "cpu", "--slots", "1"
    with (
        running_server("lwt-nano", "microgpt", *flags) as server,
        httpx.Client(base_url=server.url) as http,
    ):
        yield http


def matrix(*shape, seed=1):
    """Its outputs differ in scale."""
    return Weight(
        noise(*shape, seed=seed) * noise(*shape[:-1], 1).exp() / shape[-1] ** 0.5, torch.int8
    )


def both(kernels, *call):
    return (call_op(ops, *call)[0] for ops in (kernels, REFERENCE))


@pytest.mark.parametrize("size", [1e-6, 1e-3, 1, 1000])
def test_a_weight_moves_by_at_most_half_a_step_of_its_own_block(size):
    weight = size * matrix(3, 9, 2 * BLOCK).values
    weight[1, 2], weight[0, 0, 0] = 0, 30 * size
    integers, scales = quantize(weight)
    # A scale is rounded up to 4 bits, or to a subnormal float16.
    steps = weight.view(-1, BLOCK).abs().amax(-1, keepdim=True) / 127 * 9 / 8 + 2**-24
    assert ((dequantize(integers, scales) - weight).view(-1, BLOCK).abs() <= steps / 2).all()
    assert torch.equal(dequantize(integers, scales).float(), dequantize(integers, scales.float()))


@settings(max_examples=25)
@given(row_counts, sizes, sizes, st.booleans())
def test_rows_that_need_no_rounding_give_the_reference(kernels, rows, inputs, outputs, extras):
    x = (ROW_PEAK / 3 * noise(rows + SPARE, inputs)).round().clamp(-ROW_PEAK, ROW_PEAK)
    x[:, ::BLOCK] = -ROW_PEAK
    x *= 2.0 ** (torch.arange(inputs) // BLOCK) / ROW_PEAK
    gain = 0.5 + noise(inputs).abs()
    rest = (Norm(gain, 1e-5), Rows(noise(rows + SPARE, outputs))) if extras else ()
    call = "linear", rows, Rows(x / gain if extras else x), matrix(outputs, inputs), *rest
    assert_close(*both(kernels, *call), atol=5e-5, rtol=2e-5)


def test_an_outlier_costs_only_its_own_block_digits(kernels):
    x, weight = noise(9, 4 * BLOCK), matrix(70, 4 * BLOCK)
    x[:, 0], weight.values[:, :BLOCK] = 1e4, 0
    actual, expected = both(kernels, "linear", 9, Rows(x), weight)
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_stays_so(kernels, poison):
    x = noise(3, 70)
    x[0], x[1, 66] = 0, poison
    y, _ = call_op(kernels, "linear", 3, Rows(x), matrix(20, 70))
    assert y.isfinite().any(1).tolist() == [True, False, True]
    assert not y[0].any()


@pytest.mark.parametrize(("vocab", "size"), [(7, 1), (130, 65)])
def test_embed(kernels, vocab, size):
    assert_close(*both(kernels, "embed", vocab, Rows(torch.arange(vocab)), matrix(vocab, size)))


@pytest.mark.parametrize("rows", [1, 20])
def test_experts(kernels, rows):
    router, premix = Weight(noise(5, 72).half(), torch.float16), matrix(5, 40, 72)
    rest = Norm(torch.ones(5, 40), 1e-5), matrix(5, 40, 40), matrix(5, 72, 40), 2
    x, experts = noise(rows, 72), Experts(router, premix, *rest)
    actual, expected = both(kernels, "experts", rows, Rows(x), experts, Norm(noise(72), 1e-5))
    assert (actual - expected).norm() < 0.03 * (expected - x).norm()


def test_a_rows_result_does_not_depend_on_the_rows_beside_it():
    x, weight, ops = noise(23, 130), matrix(70, 130), CpuOps(2)
    together, _ = call_op(ops, "linear", 23, Rows(x), weight)
    for rows in (1, 2, 3):
        assert torch.equal(call_op(ops, "linear", rows, Rows(x), weight)[0], together[:rows])


@pytest.mark.slow
def test_a_gpu_passes_the_check_at_its_start(micro_folder):
    model = load_model(micro_folder, gpu_backend(some_gpu(), "graphs", "int8").ops)
    assert check_engine(Engine(model, 1, 2), micro_folder) < 1e-4


def test_states_of_the_two_precisions_are_kept_apart(micro_folder):
    assert fingerprint(micro_folder, torch.int8) != fingerprint(micro_folder)


def test_the_trained_model_loses_under_one_percent_in_perplexity(server_of_int8):
    text = (files("lwt_server.importing") / "english.txt").read_text()
    (choice,) = complete(server_of_int8, prompt=text, echo=True, max_tokens=0, logprobs=0)[
        "choices"
    ]
    rounded = choice["logprobs"]["token_logprobs"][1:]
    folder = EMBEDDED / "lwt-nano"
    request = Request(1, encode(folder, text), 0, top_logprobs=0, score_prompt=True)
    updates = Engine(load_model(folder, CpuOps(2)), 1).run(request)[1]
    exact = [score.logprob for update in updates for score in update.prompt_scores]
    assert rounded != exact
    assert math.exp(mean(exact) - mean(rounded)) < 1.01


def test_microgpt_stays_in_float32(server_of_int8):
    reply = complete(server_of_int8, model="microgpt", prompt="ann", max_tokens=1, logprobs=1)
    (top,) = reply["choices"][0]["logprobs"]["top_logprobs"]
    assert math.exp(top["a"]) == pytest.approx(0.245984, abs=2e-6)
