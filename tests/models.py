"""Small stock models with random weights, and inputs for them."""

import copy
import re
from collections import Counter

import torch
import transformers
from torch.utils._pytree import tree_map_only

import encfuse
from encfuse import analysis, passes
from encfuse.passes.settings import Precision, Settings
from encfuse.testing import assert_same_answer, randomise

LAYERS = 2
VOCABULARY = 100
_TOWER = {"hidden_size": 288, "intermediate_size": 520, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
_TEXT = _TOWER | {
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": VOCABULARY - 1,
    "pad_token_id": 1,
}
_VISION = _TOWER | {"image_size": 112, "patch_size": 14}


def prepare(model, device="cpu", dtype=torch.float16):
    return randomise(model).eval().to(device, dtype)


def build(name, device="cpu", dtype=torch.float16, attention="sdpa", **overrides):
    model_class = getattr(transformers, name)
    both = {"text_config": _TEXT, "vision_config": _VISION}
    settings = _TEXT if "Text" in name else _VISION if "Vision" in name else both
    config = model_class.config_class(**settings | overrides, attn_implementation=attention)
    return prepare(model_class(config), device, dtype)


def swin(name, device="cpu", dtype=torch.float16, attention=None, **overrides):
    """Two stages of two blocks, for images of 64 x 64 and up."""
    if name == "MaskFormerSwinModel":
        model_class = transformers.models.maskformer.MaskFormerSwinModel
    else:
        model_class = getattr(transformers, name)
    attention = attention if model_class._supports_sdpa else "eager"
    settings = {"embed_dim": 64, "depths": [2, 2], "num_heads": [2, 4], "image_size": 128, "window_size": 7}
    return prepare(
        model_class(model_class.config_class(**settings | overrides, attn_implementation=attention)),
        device,
        dtype,
    )


def gemma(device="cpu", dtype=torch.bfloat16, head_size=64, attention="sdpa", **overrides):
    sizes = {
        "hidden_size": 3 * head_size,
        "head_dim": head_size,
        "intermediate_size": 328,
        "num_hidden_layers": LAYERS,
    }
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3, "position_embedding_size": 128}
    config = transformers.Gemma4VisionConfig(**sizes | heads | overrides, attn_implementation=attention)
    return prepare(transformers.Gemma4VisionModel(config), device, dtype)


def text(batch=5, length=21, device="cpu", padded=True):
    ids = torch.randint(2, VOCABULARY - 1, (batch, length), device=device)
    lengths = torch.randint(2, length + 1, (batch, 1), device=device)
    inputs = {"input_ids": ids.scatter(1, lengths - 1, VOCABULARY - 1)}
    if padded:
        inputs["attention_mask"] = (torch.arange(length, device=device) < lengths).long()
    return inputs


def images(batch=3, device="cpu", size=(112, 112)):
    return {"pixel_values": torch.randn(batch, 3, *size, device=device)}


def inputs_for(name, device="cpu", batch=5):
    return ({} if "Vision" in name else text(batch, device=device)) | (
        {} if "Text" in name else images(batch, device)
    )


def compiled(model, **settings):
    return torch.compile(model, backend="encfuse", **settings)


class rewritten:
    """The passes without Inductor, which is quick. `ops` counts what they have made."""

    def __init__(self, model, precision=None, packs_rows=True, **settings):
        self._settings = Settings(Precision.parse(precision), packs_rows)
        self.ops, self.graphs = Counter(), []
        self._call = torch.compile(model, backend=self._backend, **settings)

    def _backend(self, module, _):
        passes.rewrite(module.graph, self._settings)
        module.graph.lint()
        module.recompile()
        self.ops.update(call.name for call in analysis.op_calls(module.graph))
        self.graphs.append(module.graph)
        return module

    def __call__(self, *args, **kwargs):
        return self._call(*args, **kwargs)

    def calls(self):
        return [call for graph in self.graphs for call in analysis.op_calls(graph)]

    def report(self):
        """What `encfuse.explain` would say, without a second trace."""
        report = encfuse.Report()
        for graph in self.graphs:
            report._add(graph)
        return report


def widen(inputs, dtype=torch.float32):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)


def wide_answer(model, *args, **kwargs):
    """Without autocast, and in a wider dtype than the call's: fp32, or fp64 if that is what it runs in."""
    weight = next(model.parameters())
    is_narrow = weight.dtype.itemsize < 4 or torch.is_autocast_enabled(weight.device.type)
    dtype = torch.float32 if is_narrow else torch.float64
    torch.set_default_dtype(dtype)  # some masks are built in it
    try:
        with torch.autocast(weight.device.type, enabled=False):
            return copy.deepcopy(model).to(dtype)(*widen(args, dtype), **widen(kwargs, dtype))
    finally:
        torch.set_default_dtype(torch.float32)


def check(fast, model, *args, **kwargs):
    """Three calls, so that on a GPU the last is replayed."""
    eager, wide = model(*args, **kwargs), wide_answer(model, *args, **kwargs)
    for _ in range(3):
        assert_same_answer(fast(*args, **kwargs), eager, wide)


def profiled_kernels(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [event.name for event in sorted(events, key=lambda event: event.time_range.start)]


def left_in_layers(report):
    """The operators left to Inductor inside modules whose path holds a number."""
    return Counter(x.operator for x in report.unfused if any(map(str.isdigit, x.module.split("."))))


def attentions(ops, kind="attention"):
    """Of a count of ops, those that attend, whether or not they make their own Q, K and V."""
    return ops[kind] + ops[kind.replace("attention", "self_attention")]


def window_attentions(ops):
    return attentions(ops, "window_attention")


def window_kernels(names):
    return sum(bool(re.search("Window(Self)?Attention", name)) for name in names)


def ops_of(model, *args, **kwargs):
    return dict(encfuse.explain(model, *args, **kwargs).ops)
