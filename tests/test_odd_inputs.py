"""Inputs that a server meets sooner or later."""

import copy

import pytest
import torch
from models import VOCABULARY, check, compiled, images, prepare, widen
from serving import (
    FAMILIES,
    GEMMA_BUDGET,
    assert_way,
    batch_for,
    check_replayed,
    encoder,
    for_each,
    mlp,
    rows,
    run_alone,
    same_bits,
    warm,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import encfuse
from encfuse.testing import assert_same_answer

gpu = pytest.mark.gpu


def test_row_that_a_dense_fp16_mask_hides_is_uniform(quick_device):
    def attend(x, mask):
        return (x @ x.transpose(-1, -2) * 0.1 + mask).softmax(-1) @ x

    x = torch.randn(2, 2, 40, 32, device=quick_device).half()
    mask = torch.full_like(x[0, 0, :, :1], torch.finfo(x.dtype).min).expand(40, 40).triu()
    mean = x.float().mean(2)
    assert encfuse.explain(attend, x, mask).ops == {"attention": 1}
    assert torch.allclose(compiled(attend)(x, mask)[:, :, 0].float(), mean, atol=2e-3)


def with_odd_padding(family, inputs):
    """Padding on the left, in holes, everywhere, and as it was."""
    if family == "clip":
        mask = inputs["attention_mask"]
        mask[:2] = 1
        mask[0, :7], mask[1, 1::3], mask[2] = 0, 0, 0
    else:
        for tensor in inputs.values():
            tensor[0], tensor[1] = tensor[0].roll(40, 0), tensor[1, torch.randperm(GEMMA_BUDGET)]
        inputs["pixel_position_ids"][2] = -1
    return inputs


@pytest.mark.parametrize(("family", "attention"), [("clip", "sdpa"), ("clip", "eager"), ("gemma", "sdpa")])
def test_odd_padding_follows_the_configured_attention(family, attention, quick_device):
    model = encoder(family, quick_device, attention=attention)
    fast = warm(model, **batch_for(family, quick_device))
    inputs = with_odd_padding(family, batch_for(family, quick_device))
    with sdpa_kernel(SDPBackend.MATH):  # cuDNN's has its own idea of a row that sees no key
        eager, wide = model(**inputs), copy.deepcopy(model).float()(**widen(inputs))
    assert_same_answer(fast(**inputs), eager, wide)
    assert_way("replay", fast, **inputs)


@for_each(["clip-vision", "swin", "gemma"])
def test_nan_image_does_not_reach_its_neighbours(family, quick_device):
    inputs = batch_for(family, quick_device)
    fast = warm(encoder(family, quick_device), **inputs)

    def by_image():
        return fast(**inputs)[0].reshape(4, -1)

    clean, pixels = by_image(), inputs["pixel_values"].clone()
    inputs["pixel_values"][1] = torch.nan
    spoiled = by_image()
    assert spoiled[1].isnan().all() and torch.equal(spoiled[[0, 2, 3]], clean[[0, 2, 3]])
    inputs["pixel_values"].copy_(pixels)
    assert torch.equal(by_image(), clean)
    assert_way("replay", fast, **inputs)


def unaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def strided(x):
    return x.new_zeros(*x.shape[:-1], 2 * x.shape[-1] + 3)[..., 3::2].copy_(x)


@for_each()
def test_strided_inputs(family, quick_device):
    model = encoder(family, quick_device)
    inputs = {name: strided(x) for name, x in batch_for(family, quick_device).items()}
    check_replayed(compiled(model), model, **inputs)


@for_each(["clip-vision", "swin"])
def test_channels_last_pixels(family, quick_device):
    model, pixels = encoder(family, quick_device), batch_for(family, quick_device)["pixel_values"]
    check_replayed(compiled(model), model, pixels.contiguous(memory_format=torch.channels_last))


@gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_unaligned_inputs_after_aligned_ones(family):
    inputs = batch_for(family, "cuda")
    fast = warm(encoder(family, "cuda"), **inputs)
    shifted = {name: unaligned(x) for name, x in inputs.items()}
    assert same_bits(fast(**shifted), fast(**inputs))
    assert_way("replay", fast, **shifted)


def take_unaligned_weights():
    model, inputs = encoder("clip", "cuda"), batch_for("clip", "cuda")
    aligned, fast = copy.deepcopy(model), warm(model, **inputs)
    for parameter in model.parameters():  # as views of one flat buffer can be
        parameter.data = unaligned(parameter.data)
    check(fast, aligned, **inputs)
    check_replayed(fast, aligned, **inputs)


@gpu
def test_unaligned_weights_after_aligned_ones():
    run_alone(take_unaligned_weights)


def test_batch_of_none(quick_device):
    model = mlp(quick_device)
    fast = warm(model, rows(quick_device))
    assert [fast(rows(quick_device, 0)).shape for _ in range(4)] == [(0, 64)] * 4
    check_replayed(fast, model, rows(quick_device))


@for_each()
def test_batch_of_none_is_refused_or_answered_as_eager_does(family, quick_device):
    model, inputs = encoder(family, quick_device), batch_for(family, quick_device, 0)
    try:
        expected = model(**inputs)[0].shape
    except RuntimeError:
        with pytest.raises(RuntimeError, match="0 elements"):
            compiled(model)(**inputs)
    else:
        assert compiled(model)(**inputs)[0].shape == expected


def start_of_the_stream(family, model):
    """A weight that is added to every token's residual stream."""
    ending = {"clip": "position_embedding.weight", "swin": "embeddings.norm.bias"}.get(family, "_table")
    return next(weight for name, weight in model.named_parameters() if name.endswith(ending))


@for_each()
def test_residual_stream_with_a_large_mean_or_outliers(family, quick_device):
    model, inputs = encoder(family, quick_device), batch_for(family, quick_device)
    fast, weight = compiled(model), start_of_the_stream(family, model)
    weight += 100
    check_replayed(fast, model, **inputs)
    weight -= 100
    weight[..., 3], weight[..., 40] = 4000, -2500
    check_replayed(fast, model, **inputs)


def test_size_past_a_kernels_limit_goes_to_inductor(quick_device):
    model, inputs = encoder("clip", quick_device, num_attention_heads=2), batch_for("clip", quick_device)
    check_replayed(compiled(model), model, **inputs)
    assert any("head size of `query` is 144" in x.reason for x in encfuse.explain(model, **inputs).unfused)


def test_image_of_the_wrong_size_is_refused(quick_device):
    fast = warm(encoder("clip-vision", quick_device), **batch_for("clip-vision", quick_device))
    with pytest.raises(ValueError, match="doesn't match model"):
        fast(**images(4, quick_device, (126, 126)))


@pytest.mark.parametrize("bad_id", [VOCABULARY, -1])
def test_id_out_of_range_is_refused_on_the_cpu(bad_id):
    model = prepare(nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, 16)))
    with pytest.raises(RuntimeError, match="such as a token id, is out of range"):
        compiled(model)(torch.tensor([3, bad_id]))


def refuse_an_index(family):
    model, inputs = encoder(family, "cuda"), batch_for(family, "cuda")
    fast = warm(model, **inputs)
    assert_way("replay", fast, **inputs)
    # Swin's only indices are those of its bias.
    indices = next(x for x in (*inputs.values(), *model.buffers()) if x.dtype == torch.long)
    indices.view(-1)[2] = 1000
    # Swin's kernel traps, where the others reach an assertion.
    with pytest.raises(RuntimeError, match=r"(?i)assert|launch.fail" if family == "swin" else r"(?i)assert"):
        fast(**inputs)[0].cpu()


@gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_index_out_of_range_is_not_answered_by_a_replay(family):
    run_alone(refuse_an_index, family)
