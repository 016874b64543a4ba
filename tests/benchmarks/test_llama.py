"""The comparison with llama.cpp, where it is installed, on small shapes."""

import pytest
from msgspec.structs import replace

from benchmarks import report
from benchmarks.contenders import over_http, worker
from benchmarks.load import PROMPT_VOCABULARY
from benchmarks.throughput import Plan, check_same_model, measure
from benchmarks.untrained import write_untrained
from benchmarks.worker import PEER
from lwt_engine.diagnostics.untrained import MAMBA2_130M, QWEN3_5_0_8B

pytest.importorskip("llama_cpp")
gguf_files = pytest.importorskip("benchmarks.gguf_files")
pytestmark = pytest.mark.slow

SMALL = {"vocab_size": PROMPT_VOCABULARY, "dim": 64}
MAMBA = replace(MAMBA2_130M, **SMALL, layers=2, heads=2)
QWEN = replace(
    QWEN3_5_0_8B,
    **SMALL,
    mlp_dim=128,
    layers=4,
    layer_types=QWEN3_5_0_8B.layer_types[:4],
    heads=4,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
)


def test_a_run_on_qwen_gives_ratios():
    plan = Plan(["int8"], streams=[1], prompts=[2048], repeats=1, headline_only=True)
    records = measure(report.QWEN, QWEN, plan)
    _, prefill, alone = (in_int8 for _, _, in_int8 in report.ratios(records))
    assert prefill
    assert alone
    assert "| int8 | 2,048 |" in report.markdown(records)


@pytest.mark.parametrize("config", [MAMBA, QWEN], ids=["mamba2", "qwen3_5"])
def test_llama_cpp_computes_the_same_model_and_no_other(config, tmp_path):
    same = write_untrained(tmp_path / "same", config)
    other = write_untrained(tmp_path / "other", replace(config, norm_eps=1e-2))
    with over_http(same, "float16") as ours:
        with worker(PEER, gguf_files.write_gguf(same, "float16")) as peer:
            check_same_model(ours, peer, "float16")
        with (
            worker(PEER, gguf_files.write_gguf(other, "float16")) as peer,
            pytest.raises(SystemExit, match="same model"),
        ):
            check_same_model(ours, peer, "float16")
