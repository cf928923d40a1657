"""Measures error in units in the last place (ULP), against a reference of higher precision."""

from jaxops.testing._report import UlpReport, assert_max_ulp, ulp_report
from jaxops.testing._sweep import SweepReport, sweep
from jaxops.testing._ulp import ulp_error

__all__ = ["SweepReport", "UlpReport", "assert_max_ulp", "sweep", "ulp_error", "ulp_report"]
