"""How memory is divided into slots and pages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lwt_engine.devices import sizing
from lwt_engine.devices.backends import cpu_backend
from lwt_engine.diagnostics.untrained import LWT_80M, QWEN3_5_0_8B
from lwt_engine.errors import ModelError
from lwt_engine.shared.settings import DEFAULT_POOL_BYTES, PAGE_SIZE
from tests.helpers.families import TINY_CONFIGS

GIB = 1 << 30


@pytest.fixture
def machine(monkeypatch):
    """Gives the default pool of a model with weights of a given size, on a machine of another."""

    def default_pool(config, weights, memory):
        monkeypatch.setattr(sizing, "read_config", lambda _: config)
        monkeypatch.setattr(sizing, "weight_bytes", lambda *_: weights)
        monkeypatch.setattr(sizing, "_usable_host_bytes", lambda: memory)
        return sizing.pool_budgets([None], cpu_backend(2), None)[0]

    return default_pool


@given(st.sampled_from([QWEN3_5_0_8B, *TINY_CONFIGS.values()]), st.integers(GIB // 8, 64 * GIB))
def test_slots_and_pages_stay_within_their_budget(config, budget):
    size = sizing.pool_size(config, budget, None)
    assert size.total_bytes <= budget
    assert (size.slots > 0, size.pages > 0) == (True, config.kv is not None)


def test_the_default_holds_a_whole_window_if_the_machine_has_room(machine):
    pages = sizing.pool_size(QWEN3_5_0_8B, machine(QWEN3_5_0_8B, 2 * GIB, 24 * GIB), None).pages
    assert (pages - 1) * PAGE_SIZE >= QWEN3_5_0_8B.max_context
    assert machine(QWEN3_5_0_8B, 2 * GIB, 4 * GIB) < GIB


def test_a_model_without_attention_keeps_its_pool(machine):
    assert machine(LWT_80M, GIB // 6, GIB) == DEFAULT_POOL_BYTES
    assert sizing.pool_size(LWT_80M, DEFAULT_POOL_BYTES, None)[:2] == (325, 0)


def test_weights_beyond_the_machine_are_refused_with_the_sizes(machine):
    with pytest.raises(ModelError, match=r"take 50\.0 GiB .* has 24\.0 GiB .* --weights int8"):
        machine(QWEN3_5_0_8B, 50 * GIB, 24 * GIB)
