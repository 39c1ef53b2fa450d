"""Attention takes in its projections, and a narrow MLP takes in attention's."""

import builders
import pytest
import torch
import torch.nn.functional as F
from models import LAYERS, build, check, compiled, prepare, rewritten, swin, text
from references import assert_matches_reference
from torch import nn

from encfuse.ops import driver, recording, tiles

gpu = pytest.mark.gpu
HEADS_OF_64 = {"hidden_size": 320, "num_attention_heads": 5}


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """A small batch then fills them."""
    monkeypatch.setattr(driver, "multiprocessors", lambda _: 2)
    recording.forget()
    yield
    recording.forget()


class Packed(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.qkv, self.change = nn.Linear(64, 3 * 128), change

    def forward(self, x):
        projected = self.qkv(x)
        if self.change == "heads come first":
            q, k, v = projected.unflatten(-1, (2, 3, 64)).permute(3, 0, 2, 1, 4)
        else:
            q, k, v = projected.unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        q, k = (k, q) if self.change == "swapped" else (q, k)
        k = k.flip(2) if self.change == "flipped" else k
        bias = x[0, :, :1].expand(-1, x.shape[1]) if self.change == "biased" else None
        attended = F.scaled_dot_product_attention(q, k, v, bias)
        return (attended, v) if self.change == "values are read" else attended


@pytest.mark.parametrize(
    "change", [None, "heads come first", "swapped", "flipped", "biased", "values are read"]
)
def test_packed_projection_and_near_misses(change, few_multiprocessors):
    model = prepare(Packed(change))
    check(fast := rewritten(model), model, torch.randn(8, 50, 64).half())
    assert fast.ops == ({"linear": 1, "attention": 1} if change else {"self_attention": 1})


@pytest.mark.parametrize(("batch", "length", "is_fused"), [(6, 77, True), (16, 14, True), (1, 77, False)])
def test_projections_are_taken_in_where_they_fill_the_tiles(batch, length, is_fused, few_multiprocessors):
    model = build("CLIPTextModel", **HEADS_OF_64)
    check(fast := rewritten(model), model, **text(batch, length, padded=False))
    assert fast.ops["self_attention"] == LAYERS * is_fused
    assert fast.ops["attention"] == fast.ops["parallel_linear"] == LAYERS * (not is_fused)


def test_symbolic_sizes_declare_every_kernel_and_stay_symbolic():
    model = prepare(Packed(None))
    fast, x = rewritten(model), torch.randn(3, 50, 64).half()
    for dim in (0, 1):
        torch._dynamo.mark_dynamic(x, dim)
    check(fast, model, x)
    (call,) = fast.calls()
    names = [kernel.name for kernel in call.kernels()]
    assert sum("Attended" in name for name in names) == len(tiles.ATTENDED)
    assert any("Attention" in name for name in names)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(fast, model, torch.randn(5, 200, 64).half())


def test_narrow_mlp_takes_in_the_projection_unless_its_sum_is_read():
    model = swin("SwinModel", depths=[1], num_heads=[2])
    pixels = torch.randn(2, 3, 56, 56).half()
    check(fast := rewritten(model), model, pixels)
    assert [x.attended is not None for x in fast.calls() if x.name == "mlp"] == [True]

    def read_the_sum(x, w):
        total = x + F.linear(x, w)
        return total, total + F.linear(F.gelu(F.linear(F.layer_norm(total, (64,)), w)), w)

    (fast := rewritten(read_the_sum))(torch.randn(70, 64).half(), torch.randn(64, 64).half())
    assert [x.attended for x in fast.calls() if x.name == "mlp"] == [None]


@gpu
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_one_symbolic_graph_serves_both_forms(attention, launched):
    model = build("CLIPTextModel", "cuda", attention=attention, **HEADS_OF_64)
    fast = compiled(model, dynamic=True)
    for batch, length, kind in [(3, 21, "Attention"), (156, 77, "Attended"), (400, 30, "Attended")]:
        launched.clear()
        check(fast, model, **text(batch, length, "cuda"))
        assert any(kind in kernel.name for kernel in launched)


@gpu
@pytest.mark.parametrize("length", [16, 29, 50, 77])
@pytest.mark.parametrize("empty_rows", ["zero", "mean"])
def test_masks_and_nan_in_one_kernel(length, empty_rows, few_multiprocessors, nan_filled, launched):
    r = builders.Random("cuda", torch.float16)
    options = {"causal": True, "key_mask": r.key_mask(47, length), "empty_rows": empty_rows}
    assert_matches_reference(call := builders.self_attention(r, 47, length, 2, 72, **options))
    assert ["Attended" in kernel.name for kernel in launched] == [True]
    call.input[6] = torch.nan
    is_spoiled = call.overload(*builders.arguments(call)).isnan().flatten(1).any(1)
    assert is_spoiled.nonzero().tolist() == [[6]]
