"""Measures error in units in the last place (ULP), against a reference of higher precision."""

from jaxops.testing._report import UlpReport, assert_max_ulp, ulp_report
from jaxops.testing._ulp import ulp_error

__all__ = ["UlpReport", "assert_max_ulp", "ulp_error", "ulp_report"]
