"""Whole models on the Triton kernels: buckets, graphs, launches and the check at each start."""

import random
from collections import Counter

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.kernel_launches import MODELS, recorded_launches
from benchmarks.kernels_check import Cost, faults
from lwt_engine.devices.backends import gpu_backend
from lwt_engine.devices.sizing import start_engine
from lwt_engine.diagnostics.each_op import op_errors
from lwt_engine.diagnostics.untrained import LWT_80M, save_untrained
from lwt_engine.diagnostics.whole_model import check_engine
from lwt_engine.engine import Engine
from lwt_engine.errors import MismatchError
from lwt_engine.messages import Request, Sampling
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.arena import Arena
from lwt_engine.ops.gpu import tiles
from lwt_engine.ops.gpu.embedding import take_rows
from lwt_engine.ops.gpu.program import Bucket, RecordedStage
from lwt_engine.ops.interface import CPU
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared.settings import DEFAULT_POOL_BYTES
from tests.helpers.families import TINY_CONFIGS
from tests.helpers.interpreter import some_gpu
from tests.helpers.oracle import oracle_logprobs
from tests.helpers.support import MICRO, TINY, tokens_of


def gpu_engine(folder, *sizes, **options):
    return Engine(load_model(folder, gpu_backend(some_gpu(), "graphs").ops), *sizes, **options)


def buckets_of(engine):
    programs = engine.runner.decode, engine.runner.mixed, engine.runner.rescore
    return [bucket for program in programs for stage in program.stages for bucket in stage.buckets]


def logprobs_of(updates):
    return [s.logprob for update in updates for s in (*update.prompt_scores, update.score) if s]


def assert_follows_the_oracle(folder, request, updates):
    text = request.prompt + tokens_of(updates)
    expected = oracle_logprobs(folder, text)[range(len(text) - 1), text[1:]]
    assert logprobs_of(updates) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(TINY, marks=pytest.mark.slow),
        replace(MICRO, dim=33, heads=3, head_dim=10, banks=1, experts=1, active_experts=1),
    ],
)
def test_a_prompt_and_its_reply_match_float64(config, tmp_path):
    folder = save_untrained(tmp_path, config)
    prompt = random.Random(0).choices(range(config.vocab_size), k=76)
    request = Request(1, prompt, 4, Sampling(seed=0, ignore_eos=True), 0, score_prompt=True)
    assert_follows_the_oracle(folder, request, gpu_engine(folder, 2, 37).run(request)[1])


def test_a_batch_that_shrinks_through_padded_buckets_matches_float64(micro_folder):
    engine, generator = gpu_engine(micro_folder, 8, 20), random.Random(0)
    requests = [
        Request(i, generator.choices(range(200), k=length), 1 + i, Sampling(seed=i), 0, True)
        for i, length in enumerate([9, 1, 2, 6, 1, 3, 7])
    ]
    engine.runner.states[:8] = torch.nan
    updates = engine.run(*requests)
    for request in requests:
        assert_follows_the_oracle(micro_folder, request, updates[request.id])
    assert engine.runner.states[7].isnan().all()


def paged_engines(folder, *sizes, **options):
    """One with graphs, whose unwritten places hold NaN, and one on the reference ops."""
    options |= {"pages": 8, "page_size": 16}
    ours = gpu_engine(folder, *sizes, **options)
    ours.runner.kv[:8] = torch.nan
    return ours, Engine(load_model(folder, ReferenceOps()), *sizes, **options)


@pytest.mark.parametrize(
    "family",
    [
        family if family == "qwen3_5" else pytest.param(family, marks=pytest.mark.slow)
        for family, config in TINY_CONFIGS.items()
        if config.kv
    ],
)
def test_a_model_with_attention_crosses_pages_in_graphs(family, tmp_path):
    """The short prompt's reply leaves its first page while the long prompt is still being read."""
    folder, generator = save_untrained(tmp_path, TINY_CONFIGS[family].reduced()), random.Random(0)
    requests = [
        Request(
            i, generator.choices(range(300), k=n), 4, Sampling(seed=i, ignore_eos=True), 0, True
        )
        for i, n in enumerate([15, 19])
    ]
    engines = paged_engines(folder, 2, 16, prefill_budget_while_decoding=7)
    actual, expected = (engine.run(*requests) for engine in engines)
    for i, request in enumerate(requests):
        assert len(logprobs_of(actual[i])) == len(request.prompt) + 3
        assert tokens_of(actual[i]) == tokens_of(expected[i])
        # A key or a value may round the other way to float16.
        assert logprobs_of(actual[i]) == pytest.approx(logprobs_of(expected[i]), abs=1e-3)
    assert engines[0].runner.decode.stages[0].buckets[0].graph


def test_a_reply_that_ends_between_two_syncs_leaves_its_neighbour_alone(tmp_path):
    folder = save_untrained(tmp_path, TINY_CONFIGS["llama"].reduced())
    # The penalty makes the first reply 5, 6 and the end.
    ending = Sampling(temperature=0, logit_bias={5: 90, 6: 60, 0: 30}, repetition_penalty=100)
    requests = (
        Request(0, [7], 9, ending),
        Request(1, [9] * 14, 5, Sampling(seed=0, ignore_eos=True)),
    )
    ours, theirs = paged_engines(folder, 2, 16, 8)
    actual, expected = ours.run(*requests), theirs.run(*requests)
    assert ours.runner.kv[8].any(), "nothing ran in the scratch page"
    assert [tokens_of(actual[i]) for i in (0, 1)] == [tokens_of(expected[i]) for i in (0, 1)]


@pytest.mark.slow
def test_the_start_up_check_passes_a_hybrid(tmp_path):
    folder = save_untrained(tmp_path, TINY_CONFIGS["qwen3_5"].reduced())
    assert check_engine(gpu_engine(folder, 2, 40, page_size=16), folder, every_bucket=False) < 1e-3


def test_the_larger_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_ENOUGH_PROGRAMS", 1)
    ops = gpu_backend(some_gpu(), "kernels").ops
    errors = op_errors(ops, replace(TINY, experts=2, banks=1), row_counts=(40, 70))
    assert errors.keys() == {"embed", "take_rows", "linear", "experts", "recurrence", "sample"}
    assert max(errors.values()) < 2e-5


@pytest.mark.parametrize(
    ("left_out", "extra", "complaint"),
    [
        ("scales", {}, r"take_rows: missing=\['scales'\], unknown=\[\]"),
        (None, {"num_wraps": 1}, r"take_rows: missing=\[\], unknown=\['num_wraps'\]"),
    ],
)
def test_a_wrong_argument_name_is_refused_when_recording(left_out, extra, complaint):
    bucket = Bucket(1, Arena(CPU))
    arguments = {name: 0 for name in take_rows.arg_names if name != left_out}
    with pytest.raises(TypeError, match=complaint):
        bucket.add(take_rows, (1,), **arguments, **extra, num_warps=1)
    assert not bucket.launches


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = save_untrained(tmp_path_factory.mktemp("lwt-80m"), LWT_80M)
    return start_engine(folder, gpu_backend(some_gpu(), "graphs"), DEFAULT_POOL_BYTES, None)


def test_a_decode_step_is_one_graph_of_at_most_100_launches(full_size):
    (stage,) = full_size.runner.decode.stages
    launches = {bucket.rows: len(bucket.launches) for bucket in stage.buckets}
    assert launches == dict.fromkeys([1, 2, 3, 4], 75) | dict.fromkeys([16, 64, 256, 325], 99)


@pytest.mark.parametrize("model", ["Qwen3.5-27B in int8", "Nemotron-3-Nano-4B"])
def test_the_largest_models_fit_the_limits_of_a_grid(model):
    assert all(n < 2**16 for launch in recorded_launches(MODELS[model]) for n in launch.grid[1:])


def test_layers_share_their_buffers(full_size):
    (stage,) = full_size.runner.decode.stages
    outputs = [launch.arguments.get("out") for launch in stage.buckets[-1].launches]
    assert len({out.data_ptr() for out in outputs if out is not None}) < 8


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def test_steps_between_two_syncs_read_nothing_back(micro_folder, monkeypatch):
    engine = gpu_engine(micro_folder, 2, 4, 4)
    engine.add(Request(1, [5], 9, Sampling(ignore_eos=True)))
    engine.step()
    calls, to_list = TorchCalls(), torch.Tensor.tolist
    monkeypatch.setattr(Bucket, "replay", lambda _: calls.names.append("graph"))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: calls.names.append("sync") or to_list(x))
    with calls:
        assert len(engine.step()) == 4
    waits = {"sync", "_local_scalar_dense", "nonzero"}
    assert [n for n in calls.names if n in {"graph", *waits}] == ["graph"] * 4 + ["sync"]


@pytest.mark.slow
def test_the_start_up_check_replays_every_graph_on_changing_inputs(micro_folder, monkeypatch):
    engine, runs, select = gpu_engine(micro_folder, 5, 18, 3), Counter(), RecordedStage.select

    def counted(stage, rows):
        runs[id(bucket := select(stage, rows))] += 1
        return bucket

    monkeypatch.setattr(RecordedStage, "select", counted)
    assert check_engine(engine, micro_folder) < 1e-4
    assert all(bucket.graph and runs[id(bucket)] >= 3 for bucket in buckets_of(engine))


@pytest.mark.slow
@pytest.mark.parametrize("left_out", ["take_rows", "step"])
def test_the_start_up_check_finds_a_graph_that_lost_a_node(micro_folder, monkeypatch, left_out):
    engine, launch = gpu_engine(micro_folder, 1, 1), Bucket.launch

    def forgetful(bucket):
        if bucket.graph and bucket is engine.runner.decode.stages[0].buckets[0]:
            bucket.launches = [x for x in bucket.launches if x.kernel.__name__ != left_out]
        launch(bucket)

    monkeypatch.setattr(Bucket, "launch", forgetful)
    with pytest.raises(MismatchError, match=r"Log-probabilities|not finite"):
        check_engine(engine, micro_folder)


def test_only_a_spill_on_gfx1151_or_too_much_shared_memory_fails_the_kernels_check():
    costs = [Cost("fine", 256, 0, 65536), Cost("spills", 256, 4, 0), Cost("large", 9, 0, 65540)]
    assert [fault.split()[0] for fault in faults("gfx1151", costs)] == ["spills", "large"]
    assert [fault.split()[0] for fault in faults("gfx942", costs)] == ["large"]
    assert not list(faults("sm_90", costs))
