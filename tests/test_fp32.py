"""fp32 on the tensor cores: its accuracy, its range, and PyTorch's switches."""

import pytest
import torch
import torch.nn.functional as F
from builders import F32, Random, attention, gated_linear, linear
from models import build, check, compiled, gemma, images, inputs_for, swin, text
from references import assert_matches_reference

from encfuse import ops
from encfuse.ops.operand import Operand
from encfuse.testing import gemma_patches

gpu = pytest.mark.gpu


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


def clip(name, attention):
    return build(name, "cuda", F32, attention), inputs_for(name, "cuda")


def patches():
    return {name: x.cuda() for name, x in gemma_patches([(21, 30), (9, 12)], 630).items()}


FAMILIES = {
    "clip-text": lambda: clip("CLIPTextModel", "sdpa"),
    "clip-vision": lambda: clip("CLIPVisionModel", "eager"),
    "siglip": lambda: clip("SiglipVisionModel", "sdpa"),
    "swin": lambda: (swin("SwinModel", "cuda", F32), images(3, "cuda", (98, 125))),
    "swinv2": lambda: (swin("Swinv2Model", "cuda", F32, window_size=8), images(3, "cuda", (128, 128))),
    "maskformer": lambda: (swin("MaskFormerSwinModel", "cuda", F32), images(3, "cuda", (98, 125))),
    "gemma": lambda: (gemma("cuda", F32, use_clipped_linears=True), patches()),
}


@gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_same_answer(family, launched):
    model, inputs = FAMILIES[family]()
    check(compiled(model), model, **inputs)
    names = " ".join(kernel.name for kernel in launched)
    assert "Linear_f32" in names and "Attention_f32" in names and "tf32" not in names


def test_operand_follows_the_switch(precision):
    assert Operand.of(F32) is Operand.F32
    precision("high")
    assert Operand.of(F32) is Operand.TF32 and Operand.of(torch.float16) is Operand.F16


@gpu
def test_change_of_the_switch_takes_effect(precision, launched):
    model, inputs = build("CLIPTextModel", "cuda", F32), text(device="cuda")
    fast = compiled(model)
    for setting, kernel in [("highest", "Linear_f32"), ("high", "Linear_tf32"), ("highest", None)]:
        precision(setting)
        launched.clear()
        check(fast, model, **inputs)
        assert any(kernel in x.name for x in launched) if kernel else not launched


def powers(count, span):
    return 10 ** torch.empty(count, device="cuda").uniform_(-span, span)


def spread_along_depth(x, weight):
    scales = powers(x.shape[1], 15)
    return x * scales, weight / scales


def one_column_apart(x, weight):
    x[:, 5], weight[:, 5] = x[:, 5] * 1e10, weight[:, 5] / 1e10
    return x, weight


RANGES = {
    "tiny": lambda x, weight: (x * 1e-30, weight),
    "huge": lambda x, weight: (x * 1e30, weight),
    "tiny by huge": lambda x, weight: (x * 1e-33, weight * 1e36),
    "near the largest": lambda x, weight: (x * 5e37, weight * 1e-3),
    "rows and columns": lambda x, weight: (
        x * powers(len(x), 15)[:, None],
        weight * powers(len(weight), 15)[:, None],
    ),
    "spread along depth": spread_along_depth,
    "one column apart": one_column_apart,
    "identity": lambda x, weight: (x * powers(x.shape[1], 25), torch.eye(*weight.shape, device="cuda")),
    "one-hot": lambda x, weight: (torch.eye(*x.shape, device="cuda"), weight * powers(x.shape[1], 25)),
}


@gpu
@pytest.mark.parametrize("shape", [(77, 200, 1000), (4099, 1400, 520)], ids=str)
@pytest.mark.parametrize("case", RANGES)
def test_every_element_is_exact_beside_its_own_terms(case, shape):
    call = linear(Random("cuda", F32), *shape)
    x, weight = RANGES[case](call.input, call.weight)
    error = ops.linear(x, weight).double() - F.linear(x.double(), weight.double())
    assert (error.abs() <= 1e-6 * F.linear(x.double().abs(), weight.double().abs())).all()


@gpu
def test_both_halves_of_a_gated_product_hold_a_spread():
    call = gated_linear(Random("cuda", F32), 300, 200, 136)
    scales = powers(136, 15)
    call.inputs, call.weights = [call.inputs[0] * scales], [weight / scales for weight in call.weights]
    assert_matches_reference(call)


@gpu
def test_infinities_and_nans_land_where_pytorchs_do():
    call = linear(Random("cuda", F32), 77, 200, 1000)
    call.input[3, 7], call.input[20, 900], call.input[50, 0] = torch.inf, -torch.inf, torch.nan
    call.weight[9, 7], call.weight[100, 64], call.weight[150, 1] = 0, torch.inf, torch.nan
    torch.testing.assert_close(
        ops.linear(call.input, call.weight, call.bias), call.reference(), equal_nan=True
    )


@gpu
def test_attention_holds_the_range():
    call = attention(Random("cuda", F32), 2, 3, 50, 50, 64)
    scales = powers(64, 30)
    call.query, call.key, call.value = call.query * scales, call.key / scales, call.value * 1e-30
    assert_matches_reference(call)
    call.value[0, 0, 7, 3] = -torch.inf
    column = ops.attention(call.query, call.key, call.value)[0, 0, :, 3]
    assert (column == -torch.inf).all()
