"""docs/benchmarks.md shows the saved report."""

import pytest

from build_tools import benchmark_page as page

pytestmark = pytest.mark.host


def test_the_page_is_what_its_report_gives():
    written = (page.DOCS / "benchmarks.md").read_text(encoding="utf-8")
    assert written == page.rendered_page(), "run `python -m build_tools.benchmark_page`"


def test_the_two_means_are_over_a_fixed_number_of_rows():
    assert (len(page.names_in("fp8")), len(page.names_in("16-bit"))) == (22, 46)


def test_ratios_are_to_the_fastest_peer_and_misses_are_bold():
    def row(name, time_us, error):
        return {
            "name": name, "work": "", "time_us": time_us, "floor_us": 1.0, "host_us": None,
            "peers_us": {"FA3": 100.0, "FlashMLA": 400.0}, "variants_us": {}, "error": error,
            "peer_errors": {"FA3": 0.02, "FlashMLA": None}, "h100_target_us": None,
            "family": "attention",
        }  # fmt: skip

    rows = [row("decode-fp8", 32.0, 0.021), row("prefill-fp8", 200.0, 0.023)]
    blocks = page.blocks(page.load() | {"rows": rows})
    assert "| Attention, fp8 | 2 of 22 | 0.80 | **2.00** | prefill-fp8 |" in blocks["summary"]
    assert "| 32.0 | FA3 100.0 | 0.32 | 1.0 | 2.1% | 2% |" in blocks["fp8"]
    assert "| 200.0 | FA3 100.0 | **2.00** | 1.0 | **2.3%** | 2% |" in blocks["fp8"]
