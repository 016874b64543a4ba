"""The arithmetic behind the figures that the docs quote."""

import pytest

from benchmarks import report
from benchmarks.contenders import HTTP
from benchmarks.report import BANDWIDTH, LWT, MAMBA, SAMPLED, Record
from benchmarks.worker import PEER


def test_a_token_of_lwt_80m_reads_49_million_weights():
    assert report.weights_per_token() == pytest.approx(49.4e6, rel=2e-3)


def test_a_ratio_is_the_median_over_runs_that_took_turns():
    def runs(model, kind, work, size, rates):
        return [Record(model, "float16", kind, work, size, {"rate": rate}) for rate in rates]

    a_token = 2 * report.weights_per_token()
    records = [
        *runs(MAMBA, HTTP, SAMPLED, 32, [900, 600, 1000]),
        *runs(MAMBA, PEER, SAMPLED, 32, [300, 150, 500]),
        *runs(LWT, HTTP, SAMPLED, 1, [400, 600, 500]),
        *runs(LWT, "", BANDWIDTH, 0, [500 * a_token, 1000 * a_token, 1000 * a_token]),
    ]
    many, _, _, alone, _ = (row[1] for row in report.ratios(records))
    assert (many, alone) == ("3.00 (2.00 to 4.00)", "0.60 (0.50 to 0.80)")
