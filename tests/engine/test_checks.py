"""The check at each start: it must find faults, and must not find any where there are none."""

import dataclasses

import pytest
import torch
from msgspec.structs import replace

from lwt_engine.diagnostics.each_op import TOLERANCE, op_errors
from lwt_engine.diagnostics.untrained import save_untrained
from lwt_engine.diagnostics.whole_model import check_engine
from lwt_engine.engine import Engine
from lwt_engine.errors import MismatchError
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.step.runner import Runner
from lwt_server.catalog.catalog import DEFAULT_MODEL
from lwt_server.catalog.locate import EMBEDDED
from tests.helpers.families import TINY_CONFIGS
from tests.helpers.support import MICRO


def check(folder, ops, slots=5):
    return check_engine(Engine(load_model(folder, ops), slots, 70, 4), folder)


@pytest.mark.parametrize("slots", [1, 70])
def test_a_trained_model_passes_and_leaves_the_engine_idle(slots):
    folder = EMBEDDED / DEFAULT_MODEL
    engine = Engine(load_model(folder, CpuOps(2)), slots, 300, 8)
    assert check_engine(engine, folder) < 2e-4
    assert sorted(engine.scheduler.free_slots) == list(range(slots))


@pytest.mark.parametrize("family", TINY_CONFIGS)
def test_every_family_passes_the_checks_of_a_machine(family, tmp_path):
    folder, ops = save_untrained(tmp_path, TINY_CONFIGS[family]), CpuOps(2)
    assert max(op_errors(ops, TINY_CONFIGS[family], (1, 40)).values()) < 2e-5
    assert check(folder, ops) < 0.002


class FirstPageOnly(ReferenceOps):
    """Right for as long as a text stays within a page."""

    def __init__(self, in_decode):
        super().__init__()
        self.in_decode = in_decode

    def attention(self, q, k, v, scale, pages, batch):
        if batch.is_decode == self.in_decode:
            first_pages = batch.page_table[:, :1].expand_as(batch.page_table)
            batch = dataclasses.replace(batch, page_table=first_pages)
        return super().attention(q, k, v, scale, pages, batch)


@pytest.mark.parametrize("in_decode", [False, True])
@pytest.mark.parametrize("every_bucket", [False, True])
def test_a_fault_past_the_first_page_is_found(tmp_path, in_decode, every_bucket):
    folder = save_untrained(tmp_path, TINY_CONFIGS["qwen3_5"])
    engine = Engine(load_model(folder, FirstPageOnly(in_decode)), 2, 8)
    engine.runner.kv.zero_()
    with pytest.raises(MismatchError, match="Log-probabilities"):
        check_engine(engine, folder, every_bucket)


def test_each_op_is_checked_in_every_kind_of_layer_and_past_a_page():
    errors = op_errors(FirstPageOnly(in_decode=False), TINY_CONFIGS["qwen3_5"], (9,))
    assert {"rotate", "multiply", "recurrence", "convolve", "discretize"} <= errors.keys()
    assert [name for name, error in errors.items() if error > TOLERANCE] == ["attention"]


class OtherRounding(ReferenceOps):
    flips = 0

    def route(self, scores, experts):
        size = scores.square().mean(1, keepdim=True).sqrt()
        nudges = 9e-4 * size * (torch.arange(scores.shape[1]) % 2)
        chosen, weights = super().route(scores + nudges, experts)
        exact, _ = super().route(scores, experts)
        self.flips += int((chosen.sort().values != exact.sort().values).sum())
        return chosen, weights


def test_a_near_tie_between_experts_is_no_fault(tmp_path):
    ops = OtherRounding()
    assert (
        check(
            save_untrained(tmp_path, replace(MICRO, experts=64, active_experts=16, layers=2)), ops
        )
        < 0.01
    )
    assert ops.flips


def forget_before_a_prompt(states, batch, run):
    if not batch.is_decode:
        states.zero_()
    return run()


def spoil_late_rows(states, batch, run):
    y = run()
    y[90:] = 0
    return y


def spoil_later_prompts(states, batch, run):
    y = run()
    if batch.starts[1] > 4:
        y[batch.starts[1] :] = 0
    return y


def spoil_one_reply_of_a_full_batch(states, batch, run):
    y = run()
    if batch.is_decode and len(y) == 16:
        y[7] = 0
    return y


@pytest.mark.parametrize(
    "fault",
    [forget_before_a_prompt, spoil_late_rows, spoil_later_prompts, spoil_one_reply_of_a_full_batch],
)
def test_a_fault_in_any_kind_of_row_is_found(micro_folder, fault):
    ops = ReferenceOps()
    recurrence = ops.recurrence
    ops.recurrence = lambda *arguments: fault(*arguments[-2:], lambda: recurrence(*arguments))
    with pytest.raises(MismatchError, match="Log-probabilities"):
        check_engine(Engine(load_model(micro_folder, ops), 20, 130), micro_folder)


class BrokenAtOneSize(ReferenceOps):
    def __init__(self, rows, value):
        super().__init__()
        self.rows, self.value = rows, value

    def experts(self, x, *arguments):
        x = super().experts(x, *arguments)
        if len(x) in self.rows:
            x[:, 0] += self.value
        return x


@pytest.mark.parametrize("rows", [[1], [3], range(5, 17), range(65, 76)])
@pytest.mark.parametrize("value", [0.2, torch.nan])
def test_a_fault_in_one_bucket_is_found(micro_folder, rows, value):
    with pytest.raises(MismatchError, match=r"Log-probabilities|not finite"):
        check(micro_folder, BrokenAtOneSize(rows, value))


def test_a_sampler_that_ignores_its_draws_is_found(micro_folder):
    ops = ReferenceOps()
    sample = ops.sample
    ops.sample = lambda logits, slots, draws, state: sample(logits, slots, draws / 2, state)
    with pytest.raises(MismatchError, match="Sampled tokens"):
        check(micro_folder, ops)


def test_a_fault_between_steps_that_share_a_sync_is_found(micro_folder, monkeypatch):
    run_ahead = Runner._run_ahead
    monkeypatch.setattr(Runner, "_run_ahead", lambda *arguments: run_ahead(*arguments).flip(0))
    with pytest.raises(MismatchError, match="back to back"):
        check(micro_folder, ReferenceOps())
