import numpy as np
import paddle
import pytest
from paddle.incubate.nn import functional

from suite.patches import Patches
from suite.shims import gpu_only

pytestmark = pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="this build has them")


def test_gpu_means_this_device_and_only_a_toolkits_check_is_told_of_cuda():
    def check_gpu():
        return paddle.is_compiled_with_cuda()

    with pytest.raises(ValueError, match="gpu"):
        paddle.set_device("gpu:1")
    with Patches("test") as patches:
        gpu_only.gpu_names(patches)
        assert paddle.set_device("gpu:1").is_cpu_place() and paddle.device.set_device(device="gpu").is_cpu_place()
        assert check_gpu() and not paddle.is_compiled_with_cuda()


def test_the_fused_norm_is_missing_and_is_supplied():
    x, scale = np.random.default_rng(0).normal(size=(2, 3, 4)), np.arange(4.0)
    arguments = paddle.to_tensor(x, stop_gradient=False), paddle.to_tensor(scale), 0.1
    with pytest.raises((RuntimeError, ValueError), match=r"not registered|cannot get its value"):
        functional.fused_rms_norm_ext(*arguments)
    with Patches("test") as patches:
        gpu_only.fused_rms_norm(patches)
        result, _ = functional.fused_rms_norm_ext(*arguments)
    np.testing.assert_allclose(result.numpy(), x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * scale)
    assert not result.stop_gradient


@pytest.mark.parametrize(
    ("causal", "bounds", "sees"),
    [
        (True, [[2], [2], [3]], ["100", "110", "001"]),
        (True, [[1, 2], [3, 3], [3, 3]], ["100", "010", "111"]),
        (False, [[2, 0], [2, 0], [3, 2]], ["110", "110", "001"]),
        (False, [[1, 2, 0, 0], [3, 3, 0, 1], [3, 3, 1, 2]], ["101", "010", "111"]),
    ],
)
def test_flashmask_is_missing_and_is_supplied(causal, bounds, sees):
    random = np.random.default_rng(0)
    query, (key, value) = random.normal(size=(1, 3, 4, 5)), random.normal(size=(2, 1, 3, 2, 5))
    arguments = *map(paddle.to_tensor, (query, key, value)), paddle.to_tensor([[bounds]], "int32")
    with pytest.raises((RuntimeError, ValueError), match=r"not registered|cannot get its value"):
        paddle.nn.functional.flashmask_attention(*arguments, causal=causal)
    with Patches("test") as patches:
        gpu_only.flashmask(patches)
        result = paddle.nn.functional.flashmask_attention(*arguments, causal=causal).numpy()
    for head in range(4):
        weights = np.exp(query[0, :, head] @ key[0, :, head // 2].T / 5**0.5) * [[*map(int, row)] for row in sees]
        np.testing.assert_allclose(result[0, :, head], weights / weights.sum(1, keepdims=True) @ value[0, :, head // 2])
