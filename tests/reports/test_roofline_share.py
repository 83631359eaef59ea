"""A share of the roofline is shown only where the roofline is a bound."""

import re

import pytest

from tvmops.core.roofline import Peaks
from tvmops.reports.pages import tune_page
from tvmops.reports.roofline import Share, roofline_share
from tvmops.schedules.cpu import catalogue
from tvmops.tune.results import KernelResult, TuneResult

PEAKS = Peaks(flops_per_second=1e11, bytes_per_second=1e10)
PRODUCT, SMALL_SUM, LARGE_SUM = (10**11, 10**6), (10**6, 4 * 10**6), (10**9, 10**10)
"""Their operations and bytes. The first and the last take a second at the roofline."""


@pytest.mark.parametrize(
    ("work", "templates", "dtype", "expected"),
    [
        (PRODUCT, ["contraction"], "float32", Share(0.5)),
        (LARGE_SUM, ["row_reduction"], "float32", Share(0.5)),
        (LARGE_SUM, ["narrow_product"], "float32", Share(0.5)),
        (LARGE_SUM, ["row_reduction"], "int32", Share(0.5)),
        (SMALL_SUM, ["row_reduction"], "float32", Share(why_not="cache")),
        (PRODUCT, ["transposition", "winograd"], "float32", Share(why_not="algorithm")),
        (LARGE_SUM, ["append"], "float32", Share(why_not="algorithm")),
        (PRODUCT, ["ragged"], "float32", Share(why_not="algorithm")),
        (PRODUCT, ["contraction"], "int32", Share(why_not="integers")),
        (PRODUCT, ["byte_product"], "float32", Share(why_not="integers")),
    ],
)
def test_the_cause_decides_even_far_below_the_roof(work, templates, dtype, expected):
    assert roofline_share(PEAKS, 2, *work, templates, dtype) == expected


def test_a_peak_that_is_clearly_passed_is_no_bound():
    assert roofline_share(PEAKS, 0.8, *PRODUCT, ["contraction"]) == Share(why_not="peak too low")


def test_no_template_that_skips_work_has_a_share():
    every = (*catalogue.TEMPLATES, *catalogue.ALTERNATIVES)
    skipping = [template.name for template in every if template.skips_work]
    assert skipping
    assert [name for name in skipping if roofline_share(PEAKS, 2, *PRODUCT, [name]).value] == []


def test_a_page_gives_the_cause_in_place_of_a_share():
    kernels = tuple(
        KernelResult(workload, template, 1, 8, 4e6, 4e6, flops=flops, bytes=nbytes)
        for workload, template, (flops, nbytes) in [
            ("matmul float32[8x8] over 8", "contraction", PRODUCT),
            ("matmul int32[8x8] over 8", "contraction", PRODUCT),
            ("conv2d float32[1x8x8x8] over 8x3x3", "winograd", PRODUCT),
            ("sum float32[8] over 8", "row_reduction", SMALL_SUM),
        ]
    )
    page = tune_page("work", TuneResult("llvm", 1, kernels, 32, {}, 1, 1, ""), PEAKS)
    last_cells = re.findall(r'<td class="number">(.*)</td>\s*</tr>', page)
    causes = (f"-<small>{cause}</small>" for cause in ("integers", "algorithm", "cache"))
    assert last_cells == ["25%", *causes]
