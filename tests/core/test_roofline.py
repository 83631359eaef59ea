import math

import pytest

import tvmops
from tvmops.core.roofline import Peaks, measure_peaks


def test_the_least_time_is_that_of_the_scarcer_resource():
    peaks = Peaks(flops_per_second=100.0, bytes_per_second=10.0)
    assert peaks.least_seconds(500, 10) == 5
    assert peaks.least_seconds(500, 80) == 8


@pytest.mark.parametrize("threads", [1, 3])
def test_the_loops_build_and_report_their_work(threads):
    peaks = measure_peaks(threads)
    assert 0 < peaks.flops_per_second < math.inf
    assert 0 < peaks.bytes_per_second < math.inf


def test_a_count_of_threads_is_checked():
    with pytest.raises(tvmops.Error, match="threads"):
        measure_peaks(-1)
