"""FP8's number format, and its ops over the whole range of their inputs."""

import pytest
import torch
from builders import BF16, F16, F32, Random, in_fp8, in_fp8_blocks, linear
from references import assert_matches_reference

from encfuse import ops
from encfuse.ops import checks, fp8, recording, tiles
from encfuse.ops.linear import Linear
from encfuse.testing import worst_row_error

gpu = pytest.mark.gpu


def test_rows_of_any_size_keep_four_bits(device):
    rows = Random(device, BF16)(6, 256) * torch.tensor(
        [[0], [1e-25], [1e-6], [1], [1e9], [1e37]], device=device
    )
    values, scales = ops.quantise(rows)
    assert values.float().abs().amax(-1).tolist() == [0] + [448] * 5
    assert worst_row_error(fp8.dequantise(values, scales), rows) < 2**-4


def test_outlier_costs_only_its_own_block(device):
    rows = Random(device, F16)(70, 272)
    rows[:, 5] = 60000
    values, scales = ops.linear_quantise(rows, [torch.eye(272, device=device, dtype=F16)], [None])
    assert scales.shape == (70, 3)
    assert worst_row_error(fp8.dequantise(values, scales)[:, 128:], rows[:, 128:]) < 2**-4


def test_outlier_costs_only_its_own_head(device):
    query, key, value = Random(device, F16)(3, 2, 3, 70, 64)
    value[:, 0, :, 5] = 60000
    values, scales = (x.transpose(1, 2).flatten(2) for x in ops.attention_quantise(query, key, value))
    joined = ops.linear(values, torch.eye(192, device=device, dtype=F16), scales=scales)
    expected = ops.attention(query, key, value).transpose(1, 2).flatten(2)
    assert worst_row_error(joined[..., 64:], expected[..., 64:]) < 2**-4


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_number_that_is_not_finite_spoils_its_own_row_only(bad, device):
    r = Random(device, F16)
    rows = r(3, 144)
    rows[1, 7] = bad
    values, scales = ops.quantise(rows)
    values, scales = ops.linear_quantise(values, [r.weight(272, 144)], [None], "relu", scales)
    results = ops.linear(values, r.weight(16, 272), scales=scales)
    assert results.isfinite().sum(-1).tolist() == [16, 0, 16]


@gpu
@pytest.mark.parametrize("block", fp8.BLOCKS)
def test_blocks_of_any_scale_add_up(block):
    call = in_fp8_blocks(linear(Random("cuda", BF16), 200, 136, 1168), block)
    call.bias = None
    call.scales *= torch.tensor([0, 1e-30, 1e-8, 1, 1e9], device="cuda")[torch.randint(5, call.scales.shape)]
    assert_matches_reference(call)


def test_kernels_refuse_what_they_cannot_load():
    r = Random("meta", F16)
    with pytest.raises(
        checks.Unsupported, match="the width of `input` is 24; the kernel takes multiples of 16"
    ):
        in_fp8(linear(r, 4, 8, 24)).check_kernel()
    with pytest.raises(checks.Unsupported, match=r"`weight` is torch\.float32"):
        in_fp8(Linear(r(4, 16), r(8, 16, dtype=F32))).check_kernel()


@gpu
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_kernel_rounds_exactly_as_the_reference(dtype):
    rows = Random("cuda", dtype)(2001, 1152, scale=3.0)
    for ours, expected in zip(ops.quantise(rows), fp8.quantise_rows(rows), strict=True):
        assert torch.equal(ours.float(), expected.float())


@gpu
@pytest.mark.parametrize(
    ("block", "tiling"), [(x, y) for x, menu in tiles.IN_FP8.items() for y in menu], ids=str
)
def test_every_tiling(block, tiling, nan_filled, monkeypatch):
    monkeypatch.setattr(tiles, "choose", lambda shape, count, _: tiles.plan_with(tiling, shape, 1, count))
    recording.forget()
    for shape in [(1, 8, 144), (77, 200, 1008), (129, 264, 256), (4099, 1400, 528)]:
        call = linear(Random("cuda", F16), *shape, residual=True)
        assert_matches_reference(in_fp8_blocks(call, block) if block else in_fp8(call))
