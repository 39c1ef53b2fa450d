"""Outputs are the caller's, and a replay does all that a direct launch does."""

import pytest
import torch
from models import compiled, profiled_kernels
from serving import FAMILIES, assert_way, batch_for, encoder, mlp, rows, same_bits, warm, way_of
from torch import nn

from encfuse.passes.nodes import tensors_in

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_survive_later_calls_and_have_the_same_bits(family):
    model = encoder(family, "cuda")
    inputs, others = (batch_for(family, "cuda") | {"output_hidden_states": True} for _ in range(2))
    model(**inputs)  # transformers installs its hooks on the first call
    fast = compiled(model)
    direct = fast(**inputs)
    expected = [x.clone() for x in tensors_in(direct)]
    assert len(direct.hidden_states) > 1

    kept = [direct, *(fast(**inputs) for _ in range(3))]
    assert not same_bits(fast(**others), expected)
    assert all(same_bits(outputs, expected) for outputs in kept)
    for tensor in tensors_in(kept[:-1]):
        tensor.fill_(torch.nan)
    assert same_bits(kept[-1], expected) and same_bits(fast(**inputs), expected)
    assert_way("replay", fast, **inputs)


def test_outputs_keep_their_aliasing():
    model, x = mlp("cuda"), rows("cuda")

    def function(x):
        y = model(x)
        return y, y[:, 8:].T

    fast = warm(function, x)
    assert_way("replay", fast, x)
    whole, view = fast(x)
    assert view.stride() == function(x)[1].stride() and view.any()
    whole.zero_()
    assert not view.any()


@pytest.mark.parametrize("has_other_reader", [False, True])
def test_pixels_are_read_where_they_lie(has_other_reader):
    model = encoder("clip-vision", "cuda")

    def function(pixels):
        return model(pixels)[0], pixels.sum() if has_other_reader else None

    first, second = (batch_for("clip-vision", "cuda")["pixel_values"] for _ in range(2))
    expected = (fast := compiled(function))(second)
    fast(first)
    assert_way("replay", fast, first)
    assert same_bits(fast(second), expected) and not same_bits(fast(first), expected)
    assert profiled_kernels(lambda: fast(first)).count("encfuse_Copies") == 1 + has_other_reader


def test_write_to_an_input_still_happens():
    model, counter = mlp("cuda"), torch.zeros(1, device="cuda")

    def counts(x, counter):
        counter.add_(1)
        return model(x)

    assert_way("direct", warm(counts, rows("cuda"), counter), rows("cuda"), counter)
    assert counter.item() == 4


def test_random_numbers_are_still_drawn():
    model, x = mlp("cuda"), rows("cuda")
    noisy = warm(lambda x: model(x + torch.rand_like(x)), x)
    assert_way("direct", noisy, x)
    assert not torch.equal(noisy(x), noisy(x))


def test_replay_can_be_turned_off():
    fast = compiled(mlp("cuda"), options={"cuda_graphs": False})
    assert {way_of(fast, rows("cuda")) for _ in range(4)} == {"direct"}


def test_replay_follows_the_precision_of_convolutions(monkeypatch):
    convolution, model = nn.Conv1d(256, 70, 3, padding=1, device="cuda"), mlp("cuda")

    def function(x):
        y = convolution(x)
        return y, model(y.half())

    x = torch.randn(8, 256, 64, device="cuda")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    fast = warm(function, x)
    assert_way("replay", fast, x)
    torch.backends.cudnn.allow_tf32 = False
    direct = fast(x)
    assert_way("direct", fast, x)
    assert_way("replay", fast, x)
    assert same_bits(fast(x), direct)
    torch.testing.assert_close(direct[0], convolution(x), atol=2e-5, rtol=0)


def test_replay_follows_a_float_that_is_an_input():
    model, x = mlp("cuda"), rows("cuda")

    def function(x, factor):
        return model(x) * factor

    fast = compiled(function, dynamic=True)
    unscaled = fast(x, 1.0)
    for factor in (2.0, -4.0, 0.0, -0.0, 2.0):
        for _ in range(3):
            result = fast(x, factor)
            assert torch.equal(result.view(torch.int16), (unscaled * factor).view(torch.int16))
        assert_way("replay", fast, x, factor)
