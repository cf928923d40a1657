"""`benchmarks.plans` changes the plans that another benchmark's kernels run."""

import jax.numpy as jnp
import pytest

from benchmarks.plans import changed, parse_changes
from jaxops._core.chip import describe
from jaxops._core.mosaic import column_sum
from jaxops._core.mosaic.split_k import Reduction, SplitK


def test_fields_change_together_and_at_any_depth():
    problem = Reduction(1, 1, 4096, 4096, True, jnp.dtype("float32"))
    plan = column_sum.plan(problem, describe((9, 0)))
    fields = ["split_k.step_terms=64", "split_k.cluster_size=1", "split_k.splits=4"]
    changes = parse_changes([f"Plan.{each}" for each in (*fields, "columns.vector_width=2")])
    edited = changed(plan, changes["Plan"])
    assert (edited.split_k, edited.columns.vector_width) == (SplitK(64, 1, 4), 2)
    assert edited.tile_outputs == plan.tile_outputs


@pytest.mark.parametrize("setting", ["workers=2", "BackwardPlan.workers"])
def test_a_setting_names_a_plan_a_field_and_a_value(setting):
    with pytest.raises(ValueError, match=r"Plan\.field=value"):
        parse_changes([setting])
