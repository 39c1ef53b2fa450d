"""Ops that are told on the device how many rows are live."""

import pytest
import torch
from builders import F16, Random, arguments, counted, linear, packed_attention
from references import assert_matches_reference

from encfuse import ops
from encfuse.ops import attention_tiles, recording, tiles
from encfuse.testing import worst_row_error

gpu = pytest.mark.gpu


def rows_of(heads):
    return heads.transpose(1, 2).flatten(0, 1)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_attend_as_if_alone(causal, device):
    call = packed_attention(Random(device, F16), [70, 0, 1, 13, 80], 80, 2, 64, causal=causal)
    rows_of(call.value)[70] = torch.nan
    results = rows_of(call.overload(*arguments(call)))
    for own in (slice(0, 70), slice(71, 84), slice(84, 164)):
        alone = (rows_of(x)[None, own].transpose(1, 2).double() for x in (call.query, call.key, call.value))
        exact = torch.nn.functional.scaled_dot_product_attention(*alone, is_causal=causal)
        assert worst_row_error(results[own], rows_of(exact)) < 2e-3
    assert results[70].isnan().all()


def test_wrong_count_is_named(device):
    r = Random(device, F16)
    with pytest.raises(TypeError, match=r"`live_rows` must be torch\.int32"):
        ops.linear(r(4, 8), r(8, 8), live_rows=r().long())
    with pytest.raises(ValueError, match=r"`offsets` must have shape \(3,\)"):
        ops.attention(*r(3, 2, 1, 4, 8), offsets=r(2).int())


@gpu
def test_offsets_that_make_no_sense_stay_inside_the_tensors():
    call = packed_attention(Random("cuda", F16), [9, 9, 9], 9, 2, 64)
    call.offsets = torch.tensor([0, 9, 2**31 - 1, -(2**31)], dtype=torch.int32, device="cuda")
    assert rows_of(call.overload(*arguments(call)))[:18].isfinite().all()


@gpu
def test_dead_tiles_are_not_written(nan_filled):
    call = linear(Random("cuda", F16), 2000, 64, 64)
    call.live_rows = torch.tensor(5, dtype=torch.int32, device="cuda")
    results = call.overload(*arguments(call))
    assert results[:5].isfinite().all() and results[256:].isnan().all()


@gpu
@pytest.mark.parametrize("tiling", tiles.MANY_ROWS + tiles.FEW_ROWS, ids=str)
def test_every_product_tiling(tiling, nan_filled, monkeypatch):
    monkeypatch.setattr(tiles, "choose", lambda shape, count, _: tiles.plan_with(tiling, shape, 1, count))
    recording.forget()
    for live in (0, 1, 129, 2600, 4099, 5000):
        assert_matches_reference(counted(linear(Random("cuda", F16), 4099, 1400, 136, residual=True), live))


@gpu
@pytest.mark.parametrize("tiling", attention_tiles.menu(attention_tiles.Head(64, 2, is_packed=True)), ids=str)
def test_every_attention_tiling(tiling, nan_filled, monkeypatch):
    monkeypatch.setattr(attention_tiles, "choose", lambda *shape: attention_tiles.plan_with(tiling, *shape))
    r = Random("cuda", F16)
    for batch, length, causal in [(1, 3, False), (60, 65, True), (60, 200, False), (5, 1100, True)]:
        lengths, mask = torch.randint(length + 1, (batch,)).tolist(), r.key_mask(batch, length)
        assert_matches_reference(packed_attention(r, lengths, length, 10, 64, causal=causal, key_mask=mask))
