import sys
import weakref

import pytest
import torch
from builders import F16, F32, Random, arguments, attention, linear, mlp
from references import assert_matches_reference
from samples import ALL, SMALL, sample
from torch.utils.flop_counter import FlopCounterMode

from encfuse import ops
from encfuse.ops import attention_tiles, checks, recording, tiles
from encfuse.ops.op import OPS


def test_every_op_has_samples():
    assert {name.partition("-")[0] for name in SMALL} == {op.name for op in OPS.values()} == set(ops.__all__)


@pytest.mark.parametrize("name", SMALL)
def test_opcheck(name, device, monkeypatch):
    allclose = torch.allclose  # opcheck looks for writes with it, and it does not take FP8
    monkeypatch.setattr(torch, "allclose", lambda a, b, **more: allclose(a.double(), b.double(), **more))
    call = sample(name, device)
    assert set(torch.library.opcheck(call.overload, arguments(call)).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_kernel_matches_reference(name, nan_filled, launched):
    recording.forget()
    first, call = sample(name, "cuda"), sample(name, "cuda")
    assert_matches_reference(first)
    assert_matches_reference(call)  # repeats the launches of the first, on other memory
    assert bool(launched) != name.endswith("empty")
    assert set(launched) <= call.kernels()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tiling"),
    [(F16, x) for x in tiles.MANY_ROWS + tiles.SOME_ROWS + tiles.FEW_ROWS]
    + [(F32, x) for x in tiles.HALVED + tiles.IN_PIECES],
    ids=str,
)
def test_every_product_tiling(dtype, tiling, nan_filled, monkeypatch):
    for splits in (1, 3, 6 if dtype == F32 else 4) if tiles.can_split(tiling) else (1,):
        monkeypatch.setattr(
            tiles, "choose", lambda shape, count, _, n=splits: tiles.plan_with(tiling, shape, n, count)
        )
        recording.forget()
        for shape in [(1, 8, 8), (77, 200, 1000), (129, 264, 64), (4099, 1400, 520)]:
            assert_matches_reference(linear(Random("cuda", dtype), *shape, residual=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tiling"),
    [
        (dtype, x)
        for dtype in (F16, F32)
        for x in attention_tiles.menu(attention_tiles.Head(64, dtype.itemsize))
    ],
    ids=str,
)
def test_every_attention_tiling(dtype, tiling, nan_filled, monkeypatch):
    monkeypatch.setattr(attention_tiles, "choose", lambda *shape: attention_tiles.plan_with(tiling, *shape))
    recording.forget()
    r = Random("cuda", dtype)
    for batch, length, causal in [(1, 3, False), (60, 65, True), (60, 200, False), (5, 1100, True)]:
        mask = r.key_mask(batch, length)
        assert_matches_reference(attention(r, batch, 10, length, length, 64, causal=causal, key_mask=mask))


@pytest.mark.gpu
def test_repeated_call_is_not_planned_again(monkeypatch):
    r = Random("cuda", F16)
    shared = linear(r, 70, 64, 64, residual=True)
    shared.residual = shared.input.view(70, 64)
    assert_matches_reference(shared)
    assert_matches_reference(linear(r, 70, 64, 64, residual=True))
    monkeypatch.setattr(tiles, "choose", None)
    assert_matches_reference(linear(r, 70, 64, 64, residual=True))
    assert_matches_reference(shared)


@pytest.mark.gpu
def test_repeated_call_skips_the_dispatcher_only_where_nothing_could_tell(monkeypatch):
    r = Random("cuda", F16)
    input, weight = r(70, 64), r.weight(64, 64).requires_grad_()
    expected = ops.linear(input, weight, activation="relu")
    with monkeypatch.context() as patches:
        patches.setattr(recording, "call", None)
        assert torch.equal(ops.linear(input.clone(), weight, None, "relu"), expected)
        assert torch.equal(torch.ops.encfuse.linear(input, weight, activation="relu"), expected)
    with pytest.raises(RuntimeError, match=r"expected at most|Unknown keyword"):
        ops.linear(input, weight, None, "relu", misspelt=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.linear(input, weight, activation="relu")
    assert "encfuse::linear" in [event.name for event in profile.events()]
    with torch.enable_grad():
        assert ops.linear(input, weight, activation="relu").requires_grad
    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.encfuse.linear: lambda *_, **__: 1}
    ) as seen:
        for _ in range(2):
            ops.linear(input, weight, activation="relu")
    assert seen.get_total_flops() == 2


def test_recording_knows_its_own_kind_of_call_and_holds_no_tensor():
    r, text = Random("cpu", F16), "'); raise SystemExit #"
    x, y = r(4, 8), r(8)
    matcher, first = recording._matcher(([x], y, None, 0.5, text)), weakref.ref(x)
    x = r(4, 8)
    assert first() is None
    assert [*map(id, matcher(((x,), y, None, 0.5, text)))] == [id(x), id(y)]
    for others in [
        ([x, x], y, None, 0.5, text),
        (x, y, None, 0.5, text),
        ([r(8, 4).T], y, None, 0.5, text),
        ([x], y.float(), None, 0.5, text),
        ([x], None, y, 0.5, text),
        ([x], y, None, 0.25, text),
        ([x], y, None, y, text),
    ]:
        assert matcher(others) is None


@pytest.mark.gpu
def test_mlp_in_slices(nan_filled, launched, monkeypatch):
    monkeypatch.setattr(sys.modules["encfuse.ops.mlp"], "_MOST_HIDDEN_BYTES", 10**6)
    for _ in range(2):
        assert_matches_reference(call := mlp(Random("cuda", F32), 2501, 96, 384))
    assert len(launched) >= 2 * 4 * 3 and set(launched) <= call.kernels()


@pytest.mark.gpu
def test_nan_stays_in_its_own_sequence():
    call = attention(Random("cuda", F16), 3, 2, 50, 50, 64)
    call.value[1], call.key[1] = torch.nan, torch.nan
    assert call.overload(*arguments(call)).isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_empty_rows(device):
    r = Random(device, F16)
    query, key, value = r(3, 1, 2, 5, 32)
    hidden = torch.zeros(1, 5, dtype=torch.bool, device=device)
    zero, mean, nan = (
        ops.attention(query, key, value, key_mask=hidden, empty_rows=x) for x in ("zero", "mean", "nan")
    )
    assert not zero.any() and nan.isnan().all()
    torch.testing.assert_close(mean, value.mean(2, keepdim=True).expand_as(mean))


def test_direct_call_is_differentiable(device):
    r = Random(device, F16)
    input, weight = r(5, 16).requires_grad_(), r.weight(8, 16)
    with torch.enable_grad():
        ops.linear(input, weight).sum().backward()
    torch.testing.assert_close(input.grad, weight.sum(0).expand(5, 16))


BAD_CALLS = {
    "`weight` must have shape": lambda r: ops.linear(r(4, 16), r(8, 24)),
    "`weight` must be torch.float16": lambda r: ops.linear(r(4, 16), r(8, 16).float()),
    "`bias` must have shape": lambda r: ops.linear(r(4, 16), r(8, 16), r(16)),
    "`residual` must be torch.float16 or torch.float32": lambda r: ops.linear(
        r(4, 8), r(8, 8), residual=r(4, 8).double()
    ),
    "`residual` must have shape": lambda r: ops.linear(r(4, 16), r(8, 16), residual=r(8)),
    "`activation` must be one of": lambda r: ops.linear(r(4, 16), r(8, 16), activation="mish"),
    "`norm_weight` must have shape": lambda r: ops.linear_norm(r(4, 16), r(8, 16), norm_weight=r(16)),
    r"`weights\[1\]` must have shape": lambda r: ops.parallel_linear(
        r(4, 8), [r(8, 8), r(16, 8)], [None, None]
    ),
    "`biases` must hold 1": lambda r: ops.parallel_linear(r(4, 8), [r(8, 8)], []),
    "`input` must be torch.float8_e4m3fn": lambda r: ops.linear(r(4, 16), r(8, 16), scales=r(4, 1).float()),
    r"`scales` must have shape \(4, 1\)": lambda r: ops.parallel_linear(
        ops.quantise(r(4, 256))[0], [r(8, 256)], [None], r(4, 2).float()
    ),
    "`input` must be a floating-point": lambda r: ops.layer_norm(r(4, 8).long()),
    "`query` must have shape": lambda r: ops.attention(r(2, 5, 32), r(2, 5, 32), r(2, 5, 32)),
    "`value` must have shape": lambda r: ops.attention(r(1, 2, 5, 32), r(1, 2, 5, 32), r(1, 2, 6, 32)),
    "`key_mask` must be torch.bool or": lambda r: ops.attention(*r(3, 1, 2, 5, 32), key_mask=r(1, 5)),
    "last dimension of `input` must be even": lambda r: ops.geglu(r(4, 5)),
    "`shift` must be two": lambda r: ops.window_attention(
        *r(3, 1, 4, 8), r(9, 1), r(16).long(), 2, 2, 2, (2, 0)
    ),
    "`gain` needs a `residual`": lambda r: ops.linear(r(4, 8), r(8, 8), gain=r(8)),
    "`attended` and `out_weight` need": lambda r: ops.mlp(
        r(4, 16), r(8, 16), None, "relu", r(16, 8), attended=r(4, 16)
    ),
    "`heads` is 3, and must divide 8": lambda r: ops.self_attention(r(1, 4, 8), [r(24, 8)], [None], 3),
    "holds Q, K and V": lambda r: ops.self_attention(r(1, 4, 8), [r(16, 8)], [None], 1),
    "`weights` must hold 1 or 3": lambda r: ops.self_attention(r(1, 4, 8), [r(8, 8)] * 2, [None] * 2, 1),
    "`mask` must broadcast": lambda r: ops.masked_softmax(r(4, 5), r(4, 6)),
    "`pixels` of shape": lambda r: ops.patch_embed(r(1, 1, 32, 32), r(8, 3, 16, 16)),
    "`positions` must have shape": lambda r: ops.patch_embed(
        r(1, 3, 32, 32), r(8, 3, 16, 16), positions=r(5, 8)
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_argument_is_named(message, device):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message](Random(device, F16))


@pytest.mark.gpu
def test_call_past_a_limit_is_refused_before_any_launch(launched):
    r = Random("cuda", F16)
    with pytest.raises(checks.Unsupported, match="the width of `input` is 12"):
        ops.linear(r(4, 12), r(8, 12))
    with pytest.raises(checks.Unsupported, match="the head size of `query` is 136"):
        ops.attention(*r(3, 1, 1, 4, 136))
    assert not launched
