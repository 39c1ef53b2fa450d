"""The `precision` option: which products it changes, and by how much."""

import pytest
import torch
import torch.nn.functional as F
from builders import BF16, F16, F32
from models import (
    LAYERS,
    build,
    compiled,
    gemma,
    images,
    left_in_layers,
    prepare,
    rewritten,
    swin,
    text,
    wide_answer,
    widen,
)
from torch import nn

import encfuse
from encfuse import backend
from encfuse.ops import driver
from encfuse.options import Options
from encfuse.passes import fp8
from encfuse.passes.nodes import same_layout, tensors_in
from encfuse.passes.settings import GROUPS
from encfuse.testing import assert_same_answer, gemma_patches, worst_row_error

gpu = pytest.mark.gpu
WIDE = {"hidden_size": 384, "intermediate_size": 528}
MODELS = {
    "text": (lambda **x: build("CLIPTextModel", num_attention_heads=6, **WIDE, **x), text),
    "siglip": (lambda **x: build("SiglipVisionModel", num_hidden_layers=1, **WIDE, **x), images),
    "swin": (lambda **x: swin("SwinModel", depths=[2], num_heads=[2], **x), lambda: images(2, size=(66, 80))),
    "gemma": (
        lambda **x: gemma(num_hidden_layers=1, intermediate_size=336, **x),
        lambda: gemma_patches([(6, 9), (3, 12)], 63),
    ),
}


def make(name, dtype, device="cpu"):
    model, inputs = MODELS[name]
    return model(dtype=dtype, device=device), {k: x.to(device) for k, x in widen(inputs(), dtype).items()}


@pytest.fixture
def fp8_at_any_size(monkeypatch):
    monkeypatch.setattr(fp8, "FEWEST_ROWS", 16)
    monkeypatch.setattr(fp8, "FEWEST_CHANNELS", 16)


def operand_types(fast):
    """Of the products, in order."""
    return [next(x.tensors()).dtype for x in fast.calls() if "linear" in x.name or x.name == "qkv_heads"]


def error_of(outputs, exact):
    return worst_row_error(tensors_in(outputs)[0], tensors_in(exact)[0])


def assert_same_layouts(ours, eager):
    for actual, expected in zip(tensors_in(ours), tensors_in(eager), strict=True):
        assert actual.dtype == expected.dtype and same_layout(actual, expected)


def assert_errs_as_fp8(ours, model, inputs):
    """E4M3 has 4 bits to bf16's 8."""
    exact = wide_answer(model, **inputs)
    in_bf16 = error_of(model.bfloat16()(**widen(inputs, BF16)), exact)
    assert in_bf16 < error_of(ours, exact) < 2**4 * in_bf16


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("int8", "`precision` must be one of 'fp8', 'fp16', 'bf16', not 'int8'"),
        (torch.float16, "must be one of 'fp8', 'fp16', 'bf16', or a dict"),
        ({"mlp": "fp8"}, "no key 'mlp'; its keys are qkv, attention_out, mlp_up, mlp_down, residual"),
        ({"qkv": "fp32"}, r"`precision\['qkv'\]` must be one of 'fp8', 'fp16', 'bf16'"),
        ({"qkv": ["fp8"]}, r"`precision\['qkv'\]` must be one of"),
        ({"residual": "fp16"}, "must be one of 'fp32', not 'fp16'"),
    ],
)
def test_wrong_policy_lists_the_right_ones(option, message):
    with pytest.raises((TypeError, ValueError), match=message):
        encfuse.accelerate(nn.Linear(8, 8), precision=option)


@pytest.mark.parametrize("name", MODELS)
def test_fp32_model_in_16_bits_errs_no_more_than_the_converted_model(name):
    model, inputs = make(name, F32)
    fast = rewritten(model, "bf16")
    ours, exact = fast(**inputs), wide_answer(model, **inputs)
    assert_same_layouts(ours, model(**inputs))
    assert set(operand_types(fast)) == {BF16} and fast.ops["cast"] == 1 and not left_in_layers(fast.report())
    assert {next(x.tensors()).dtype for x in fast.calls() if "attention" in x.name} == {BF16}
    assert error_of(ours, exact) <= 2 * error_of(model.bfloat16()(**widen(inputs, BF16)), exact)


@pytest.mark.parametrize("name", MODELS)
def test_fp8_takes_every_product_of_the_layers(name, fp8_at_any_size):
    model, inputs = make(name, F16)
    fast = rewritten(model, "fp8")
    ours, layers = fast(**inputs), 2 if name in ("text", "swin") else 1
    assert_same_layouts(ours, model(**inputs))
    head = name == "siglip"  # its K and V have many rows
    assert operand_types(fast).count(torch.float8_e4m3fn) == 4 * layers + head
    # Only heads of 64 are quantised by attention itself.
    by_attention = layers * (name in ("text", "gemma"))
    assert fast.ops["attention_quantise"] == by_attention
    assert sum(x.eps is None for x in fast.calls() if x.name == "quantise") == layers + head - by_attention
    assert fast.ops["linear_quantise"] == layers and not left_in_layers(fast.report())
    assert_errs_as_fp8(ours, model, inputs)


class Projected(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.qkv, self.out, self.change = nn.Linear(64, 3 * 128), nn.Linear(128, 64), change

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads)
        order = (0, 2, 3, 1) if self.change == "heads come last" else (0, 2, 1, 3)
        joined = attended.permute(order).flatten(2)
        projected = self.out(joined.flatten(0, 1) if self.change == "rows are joined" else joined)
        return (projected, attended) if self.change == "result is read" else (projected,)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("change", [None, "rows are joined", "heads come last", "result is read"])
def test_attention_quantises_its_result_and_near_misses(change, dynamic, fp8_at_any_size):
    model, x = prepare(Projected(change)), torch.randn(3, 50, 64).half()
    fast = rewritten(model, {"attention_out": "fp8"}, dynamic=dynamic)
    assert 0.01 < error_of(fast(x), wide_answer(model, x)) < 0.1
    attention = "self_attention" if dynamic else "attention"
    is_fused = change in (None, "rows are joined")
    assert set(fast.ops) - {"linear"} == ({f"{attention}_quantise"} if is_fused else {attention, "quantise"})


@pytest.mark.parametrize("group", GROUPS)
def test_each_group_is_set_alone(group, fp8_at_any_size):
    model, inputs = make("text", F16)
    fast = rewritten(model, {group: "fp8"})
    assert error_of(fast(**inputs), wide_answer(model, **inputs)) < 0.1
    assert [x != F16 for x in operand_types(fast)] == [x == group for x in GROUPS] * LAYERS


def test_groups_of_an_fp32_model_take_different_types(fp8_at_any_size):
    model, inputs = make("text", F32)
    fast = rewritten(model, {"qkv": "fp16", "mlp_up": "bf16", "mlp_down": "fp8"})
    assert error_of(fast(**inputs), wide_answer(model, **inputs)) < 0.1
    assert operand_types(fast) == [F16, F32, BF16, torch.float8_e4m3fn] * LAYERS


def mlp(width=384):
    layers = nn.LayerNorm(width), nn.Linear(width, 400), nn.GELU(), nn.Linear(400, width)
    return prepare(nn.Sequential(*layers), dtype=BF16)


def test_few_rows_and_narrow_products_stay_in_16_bits():
    fast = rewritten(model := mlp(), "fp8", dynamic=True)
    for rows in (70, fp8.FEWEST_ROWS, 300, 5000):
        x = torch.randn(rows, 384, dtype=BF16)
        assert (error_of(fast(x), wide_answer(model, x)) > 0.02) == (rows >= fp8.FEWEST_ROWS)
    assert len(fast.graphs) == 2
    narrow = rewritten(mlp(fp8.FEWEST_CHANNELS - 16), "fp8")
    narrow(torch.randn(5000, fp8.FEWEST_CHANNELS - 16, dtype=BF16))
    assert operand_types(narrow) == [BF16, BF16]


def test_view_made_outside_a_region_without_gradients():
    def run(x, weight):
        flat = x.view(-1, 64)
        with torch.no_grad():
            return F.linear(flat, weight)

    args = torch.randn(4, 20, 64), torch.randn(64, 64)
    with torch.enable_grad():
        assert 1e-4 < error_of(rewritten(run, "fp16")(*args), run(*args)) < 2e-3


def test_attention_that_the_model_widens_stays_wide():
    def attend(x, weight):
        heads = F.linear(x, weight).unflatten(-1, (2, 32)).transpose(1, 2).float()
        return F.scaled_dot_product_attention(heads, heads, heads)

    fast = rewritten(attend, "bf16")
    fast(torch.randn(2, 9, 64, dtype=BF16), torch.randn(64, 64, dtype=BF16))
    assert [x.query.dtype for x in fast.calls() if x.name == "attention"] == [F32]


@pytest.mark.parametrize("name", MODELS)
def test_fp32_residual_keeps_the_outputs_types(name):
    model, inputs = make(name, BF16)
    fast = rewritten(model, {"residual": "fp32"})
    assert_same_answer(fast(**inputs), model(**inputs), wide_answer(model, **inputs))
    residuals = [x.residual for x in fast.calls() if getattr(x, "residual", None) is not None]
    assert {x.dtype for x in residuals} == {F32} and set(operand_types(fast)) == {BF16}


@pytest.mark.parametrize("layer_scale", [False, True])
def test_fp32_residual_keeps_updates_that_16_bits_would_lose(layer_scale):
    def run(x, weight, scale):
        for _ in range(32):
            branch = F.linear(F.layer_norm(x, (64,)), weight)
            x = x + (branch * scale if layer_scale else branch)
        return x

    args = torch.randn(70, 64) + 64, torch.randn(64, 64) * 0.005, torch.ones(64)
    args = widen(args, BF16)
    exact = run(*widen(args))
    assert error_of(rewritten(run, {"residual": "fp32"})(*args), exact) < error_of(run(*args), exact) / 4


@pytest.mark.parametrize("precision", ["fp8", "fp16"])
def test_weights_stay_live(precision, device):
    model, x = mlp().to(device, F32), torch.randn(fp8.FEWEST_ROWS, 384, device=device)
    fast = compiled(model, options={"precision": precision})
    for _ in range(4):
        model[1].weight.data.neg_()
        assert 1e-4 < error_of(fast(x), model(x)) < (0.1 if precision == "fp8" else 0.002)


def test_report_follows_the_models_options(fp8_at_any_size):
    model, inputs = make("text", F16)
    assert encfuse.explain(compiled(model, options={"precision": "fp8"}), **inputs).ops["quantise"]
    function = compiled(lambda **x: model(**x), options={"precision": "fp8"})
    assert encfuse.explain(function, **inputs).ops["quantise"]
    assert not encfuse.explain(model, **inputs).ops["quantise"]
    assert encfuse.explain(encfuse.accelerate(model, precision="fp8"), **inputs).ops["quantise"]


def test_gpu_without_kernels_gets_no_fp8(monkeypatch):
    graph = torch.fx.Graph()
    with torch._subclasses.FakeTensorMode():
        graph.placeholder("x").meta["example_value"] = torch.empty(1, device="cuda")
    for has_kernels in (True, False):
        monkeypatch.setattr(driver, "has_kernels", lambda _, answer=has_kernels: answer)
        kept = backend._for_device(graph, Options.parse({"precision": "fp8"}))
        assert bool(kept.precision.fp8_groups) == kept.packs_rows == has_kernels


@gpu
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_fp8_kernels_run(name, dtype, fp8_at_any_size, launched):
    model, inputs = make(name, dtype, "cuda")
    fast = compiled(model, options={"precision": "fp8"})
    first, _, replayed = (tensors_in(fast(**inputs))[0] for _ in range(3))
    assert torch.equal(first, replayed) and any("Linear_Fp8" in kernel.name for kernel in launched)
    assert_errs_as_fp8(first, model, inputs)


@gpu
@pytest.mark.parametrize("name", MODELS)
def test_mixed_kernels_run(name, launched):
    model, inputs = make(name, BF16, "cuda")
    eager, exact = model(**inputs), wide_answer(model, **inputs)
    assert_same_answer(compiled(model, options={"precision": {"residual": "fp32"}})(**inputs), eager, exact)
    narrowed = compiled(model.float(), options={"precision": "bf16"})(**widen(inputs))
    assert error_of(narrowed, exact) <= 2 * error_of(eager, exact)
    assert {x.name.split("_")[2] for x in launched if x.name.startswith("encfuse_Linear_")} >= {"bf16"}
