"""Rows that no output depends on are not computed, and the answer stays the same."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from builders import BF16
from models import LAYERS, build, check, compiled, gemma, images, prepare, rewritten, text, widen
from torch import nn

import encfuse
from encfuse.ops.parallel_linear import ParallelLinear
from encfuse.ops.qkv_heads import QkvHeads
from encfuse.passes import fp8, packed_rows
from encfuse.testing import gemma_patches, worst_row_error

gpu = pytest.mark.gpu


class Reading(nn.Module):
    """A function of a model and its inputs, as a module that `check` can widen."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *args, **kwargs):
        return self.function(self.model, *args, **kwargs)


def pooled(model):
    return Reading(model, lambda model, **inputs: model(**inputs).pooler_output)


def tokens_of_products(fast):
    """For each product of the layers, how many tokens of a sequence it takes."""
    inputs = (next(call.tensors()) for call in fast.calls() if "linear" in call.name)
    return [x.shape[1] for x in inputs if x.dim() == 3]


def dinov2():
    config = transformers.Dinov2Config(
        hidden_size=288, num_hidden_layers=LAYERS, num_attention_heads=4, image_size=112
    )
    return prepare(transformers.Dinov2Model(config))


def open_clip_text():
    model = pytest.importorskip("open_clip").model
    vision = model.CLIPVisionCfg(layers=1, width=64, image_size=32)
    words = model.CLIPTextCfg(context_length=21, vocab_size=100, width=288, heads=4, layers=LAYERS)
    return Reading(
        prepare(model.CLIP(64, vision, words)), lambda model, input_ids: model.encode_text(input_ids)
    )


def left_padded(batch):
    """Some captions end on a token that the mask hides, and that may see no key."""
    inputs = text(batch)
    return inputs | {"attention_mask": inputs["attention_mask"].flip(1)}


# A model that returns its embeddings alone, and inputs for a batch.
PICKING = {
    "clip-vision": (lambda: pooled(build("CLIPVisionModel")), images),
    "dinov2": (lambda: pooled(dinov2()), images),  # a view, with a layer scale before it
    "siglip-text": (lambda: pooled(build("SiglipTextModel")), text),
    "clip-text": (lambda: pooled(build("CLIPTextModel")), text),
    "clip-text-left-padded": (lambda: pooled(build("CLIPTextModel", attention="eager")), left_padded),
    "open_clip": (open_clip_text, lambda batch: text(batch, padded=False)),
}
PACKING = ["open_clip", "clip-text", "clip-text-left-padded"]


@pytest.mark.parametrize("name", PICKING)
def test_last_layer_computes_one_token_after_its_keys_and_values(name):
    model, inputs = PICKING[name][0](), PICKING[name][1](64)
    check(fast := rewritten(model), model, **inputs)
    length = tokens_of_products(fast)[0]
    assert tokens_of_products(fast) == [length] * (4 * LAYERS - 3) + [1] * 4
    assert [x.query.shape[2] for x in fast.calls() if x.name == "attention"] == [length, 1]
    assert "skipped: every token but the one that is read" in str(fast.report())


@pytest.mark.parametrize("hidden_states", [False, True])
def test_every_row_is_computed_where_hidden_states_are_returned(hidden_states):
    model, inputs = build("CLIPTextModel"), text(100)
    fast = rewritten(model)
    check(fast, model, **inputs, output_hidden_states=hidden_states)
    assert not fast.report().skipped and set(tokens_of_products(fast)) == {21}


def test_few_rows_are_left_whole():
    assert not encfuse.explain(pooled(build("CLIPVisionModel")), **images(1)).skipped


def _rows(x, y):
    return torch.arange(len(x)), y


# What is made of a product's result, and whether one token is enough for it.
READINGS = {
    "negative": (lambda x, at: x[:, -2], True),
    "ellipsis": (lambda x, at: x[..., 3, :] * 2, True),
    "one-each": (lambda x, at: x[_rows(x, at - 20)], True),
    "scaled-by-token": (lambda x, at: (x * at.view(20, 1, 1).expand(20, 20, 1))[:, 0], True),
    "shuffled": (lambda x, at: x[at, at], False),
    "channel": (lambda x, at: x[..., 0], False),
    "two-tokens": (lambda x, at: x[:, 0] + x[:, 1], False),
    "mixed-tokens": (lambda x, at: x.cumsum(1)[:, 5], False),
    "transposed": (lambda x, at: x.transpose(0, 1)[:, 0], False),
    "scaled-by-position": (lambda x, at: (x * at[:, None])[:, 0], False),
    "written": (lambda x, at: x[:, 0].add_(x.mean(1)), False),
}


@pytest.mark.parametrize("name", READINGS)
def test_only_a_single_token_is_picked(name):
    read, is_enough = READINGS[name]
    model = Reading(prepare(nn.Linear(32, 48)), lambda model, x, at: read(F.gelu(model(x)), at))
    check(fast := rewritten(model), model, torch.randn(20, 20, 32).half(), torch.randperm(20))
    assert tokens_of_products(fast) == [1 if is_enough else 20]


def test_returned_token_keeps_its_strides_and_its_copies_stay_copies(device):
    def read(model, x):
        first, last = model(x)[:, 0], model(-x)[:, -1]
        return first, last.contiguous(), last.flatten()

    model = Reading(prepare(nn.Linear(32, 48), device), read)
    check(fast := compiled(model), model, x := torch.randn(20, 20, 32, device=device).half())
    assert len({output.untyped_storage().data_ptr() for output in fast(x)}) == 3
    assert len(encfuse.explain(model, x).skipped) == 2


@pytest.mark.parametrize("packs_rows", [False, True])
def test_position_out_of_range_is_still_refused(packs_rows):
    model = Reading(build("CLIPTextModel"), lambda model, at, **x: model(**x)[0][_rows(at, at)])
    with pytest.raises(IndexError):
        rewritten(model, packs_rows=packs_rows)(torch.full((100,), 21), **text(100))


@pytest.fixture
def counts(monkeypatch):
    """The `live_rows` that real calls of `parallel_linear` and `qkv_heads` get."""
    seen = []
    for op in (ParallelLinear, QkvHeads):

        def reference(call, original=op.reference):
            seen.append(call.live_rows)
            return original(call)

        monkeypatch.setattr(op, "reference", reference)
    return seen


@pytest.mark.parametrize("name", PACKING)
def test_causal_tower_stops_at_each_captions_end(name, counts):
    model = PICKING[name][0]()
    fast = rewritten(model)
    for _ in range(2):
        inputs = PICKING[name][1](100)
        check(fast, model, **inputs)
        lengths = inputs["input_ids"].argmax(1) + 1
        if "left" in name:  # a row that sees no key averages all values
            lengths = lengths.where(inputs["attention_mask"][:, 0] == 1, 21)
        assert counts[-1] == lengths.sum()
    packed = [getattr(x, "live_rows", getattr(x, "offsets", None)) is not None for x in fast.calls()]
    assert len(fast.graphs) == 1 and all(packed[: 5 * LAYERS + 1])
    assert fast.report().skipped == [f"the tokens after the last that is read, in {LAYERS} layers"]


def test_fp32_model_is_packed_once_its_products_are_narrow(counts, monkeypatch):
    monkeypatch.setattr(fp8, "FEWEST_ROWS", 1)
    monkeypatch.setattr(fp8, "FEWEST_CHANNELS", 16)
    model, inputs = open_clip_text().float(), text(100, padded=False)
    packed = rewritten(model, "fp8")(**inputs)
    assert counts[0] == (inputs["input_ids"].argmax(1) + 1).sum()
    assert worst_row_error(packed, model(**inputs)) < 0.1


def test_mask_that_stops_being_causal_is_obeyed(counts):
    model, inputs = open_clip_text(), text(100, padded=False)
    check(fast := rewritten(model), model, **inputs)
    model.model.attn_mask.data[0, 20] = 3.0
    check(fast, model, **inputs)
    assert len(fast.graphs) == 1 and counts[0] < counts[-1] == 100 * 21


def test_tower_that_is_not_causal_is_not_packed():
    model = Reading(build("SiglipTextModel"), lambda model, at, **x: model(**x)[0][_rows(at, at)])
    check(fast := rewritten(model), model, torch.randint(21, (100,)), **text(100))
    assert tokens_of_products(fast)[-1] == 1 and "after the last" not in str(fast.report())


def padded_images(grids, device="cpu"):
    return {k: x.to(device) for k, x in widen(gemma_patches(grids, 63), BF16).items()}


@pytest.fixture
def packs_few_rows(monkeypatch):
    monkeypatch.setattr(packed_rows, "FEWEST_PADDED_ROWS", 16)


@pytest.mark.parametrize("clipped", [False, True])
def test_gemmas_padding_is_not_computed(clipped, counts, packs_few_rows):
    model = gemma(use_clipped_linears=clipped)
    fast = rewritten(model)
    for grids in ([(6, 9), (3, 12), (3, 3)], [(3, 21), (6, 6), (6, 3)]):
        check(fast, model, **padded_images(grids))
        assert counts[-1] == sum(height * width for height, width in grids)


def test_through_the_backend_with_changing_sizes(device, launched):
    model = pooled(build("CLIPTextModel", device))
    fast = compiled(model)
    for batch in (100, 300, 170):
        inputs = text(batch, device=device)
        torch._dynamo.maybe_mark_dynamic(inputs["input_ids"], 0)
        check(fast, model, **inputs)
    assert any("Counted" in kernel.name for kernel in launched) == (device == "cuda")


@gpu
@pytest.mark.parametrize("name", PICKING)
@pytest.mark.parametrize("batch", [64, 100])
def test_same_answer(name, batch, launched):
    model = PICKING[name][0]().cuda()
    fast = compiled(model)
    for _ in range(2):  # one CUDA graph serves other lengths
        check(fast, model, **{key: x.cuda() for key, x in PICKING[name][1](batch).items()})
    assert any("Counted" in kernel.name for kernel in launched) == (batch == 100 and name in PACKING)


@gpu
def test_gemma_gives_the_same_answer_packed(packs_few_rows, launched):
    model = gemma("cuda", use_clipped_linears=True)
    fast = compiled(model)
    for grids in ([(6, 9), (3, 12), (3, 3)], [(3, 21), (6, 6), (6, 3)]):
        check(fast, model, **padded_images(grids, "cuda"))
    assert any("Counted" in kernel.name for kernel in launched)
