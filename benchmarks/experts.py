"""Times gemv with an index, as in a mixture of experts. Each token picks its experts at random.

python -m benchmarks.experts --shapes=128x1536x2048 --tokens=32,128 --picks=8
"""

import itertools
from collections.abc import Iterator

from absl import flags

from benchmarks import random_calls, runner, shapes
from benchmarks.cases import Case

_SHAPES = flags.DEFINE_list("shapes", ["128x1536x2048"], "Experts, outputs and terms.")
_TOKENS = flags.DEFINE_list("tokens", ["32", "128"], "How many vectors pick experts.")
_PICKS = flags.DEFINE_integer("picks", 8, "The experts of each token.", lower_bound=1)
_WEIGHTS = flags.DEFINE_list("weights", ["plain"], "As for benchmarks.gemv.")

# Plain JAX may also copy the picked experts, if that takes about this many elements or fewer.
_MOST_ELEMENTS = 2**28


def cases() -> Iterator[Case]:
    choices = runner.DTYPES.value, _WEIGHTS.value, _TOKENS.value, _SHAPES.value
    for dtype, weights, tokens, text in itertools.product(*choices):
        shape, stored = shapes.parse_shape(text), dtype if weights == "plain" else weights
        call = random_calls.Gemv(shape, "N", int(tokens), stored, dtype, dtype, _PICKS.value, "")
        yield random_calls.gemv_case(call, _MOST_ELEMENTS, runner.on_gpu())


if __name__ == "__main__":
    runner.main(cases)
