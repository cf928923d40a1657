import numpy as np
import pytest
from absl import app

from examples import checkpoint
from examples.solve import solve
from tests import tiny_llama
from tests.support import in_new_process, normal


def test_llama_3_slows_the_pairs_that_turn_rarely():
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8, "low_freq_factor": 1}
    rope |= {"high_freq_factor": 4, "original_max_position_embeddings": 40 * np.pi}
    # The second pair turns twice, which is a third of the way from 1 to 4.
    expected = [1, 0.1 * (2 / 3 / 8 + 1 / 3), 0.01 / 8, 0.001 / 8]
    np.testing.assert_allclose(checkpoint.rope_frequencies(8, rope), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type is yarn"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, settings, message):
    tiny_llama.write(tmp_path, **settings)
    with pytest.raises(app.UsageError, match=message):
        checkpoint.read(str(tmp_path))


def test_checking_a_layer(tmp_path):
    flags = [*tiny_llama.write(tmp_path), "--layer=1", "--implementation=ffi"]
    assert "down_proj" in in_new_process("examples/check_decoder_layer.py", *flags)


def test_an_fp8_tensor_survives_a_checkpoint():
    printed = in_new_process("examples/load_fp8.py")
    assert "float8_e4m3fn (200, 256), with (2, 2) scales" in printed


@pytest.mark.slow
def test_training_learns_as_with_flaxs_norm():
    pytest.importorskip("flax")
    from examples import train

    ours, theirs = (train.train(norm, 10) for norm in (train.RMSNorm, train.nnx.RMSNorm))
    assert ours[-1] < 0.7 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=0.02)


def test_the_solver_converges_or_stops_at_its_cap():
    a, b = normal(0, (20, 20)) + 30 * np.eye(20, dtype="float32"), normal(1, 20)
    x, steps = solve(a, b, 1e-5, 50)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-5)
    assert 3 < steps < 50
    assert solve(a, b, 1e-5, 3)[1] == 3
