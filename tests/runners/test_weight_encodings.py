"""The encodings in which runners receive weights."""

import numpy as np
import pytest

from ttsconform.fixtures.ops.encoding import decode_tensor, encode_tensor
from ttsconform.fixtures.ops.graph import Spec


@pytest.mark.parametrize(
    ("dtype", "max_error"), [("f16", 3e-4), ("bf16", 2e-3), ("q8_0", 6e-3), ("q6_k", 0.022), ("q4_k", 0.085)]
)
def test_encoded_weights_decode_with_gguf(dtype, max_error):
    weights = np.random.default_rng(0).standard_normal((16, 512), np.float32)
    weights[0] = 0
    encoded = encode_tensor(weights, dtype)
    assert encoded.nbytes == Spec(weights.shape, dtype).nbytes
    assert 0 < np.std(decode_tensor(encoded, dtype) - weights) < max_error
