"""Compares arrays with a reference: by tolerances, or in units in the last place (ULP)."""

from jaxops.testing._allclose import assert_allclose
from jaxops.testing._report import UlpReport, assert_max_ulp, ulp_report
from jaxops.testing._sweep import SweepReport, sweep
from jaxops.testing._ulp import ulp_error

__all__ = [
    "SweepReport",
    "UlpReport",
    "assert_allclose",
    "assert_max_ulp",
    "sweep",
    "ulp_error",
    "ulp_report",
]
