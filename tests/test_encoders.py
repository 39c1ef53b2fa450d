"""Encoders from other families and libraries, which the same rules must serve."""

import models
import pytest
import torch
import torch.nn.functional as F
import transformers
from models import LAYERS, check, compiled, left_in_layers, prepare, rewritten, text
from torch import nn

WIDTH, HEADS = 288, 4
_TOWER = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
_IMAGE = {"image_size": 112, "patch_size": 14}


def pixels(height=112, width=112):
    return [torch.randn(3, 3, height, width).half()]


def vit():
    return transformers.ViTModel(transformers.ViTConfig(**_TOWER, **_IMAGE, intermediate_size=520)), pixels()


def dinov2(**settings):
    return transformers.Dinov2Model(transformers.Dinov2Config(**_TOWER, **_IMAGE, **settings)), pixels()


def siglip2():
    config = transformers.Siglip2VisionConfig(**_TOWER, intermediate_size=520, num_patches=16, patch_size=8)
    grids = torch.tensor([[6, 6], [4, 5]])
    mask = (torch.arange(36) < grids.prod(1, keepdim=True)).int()
    return transformers.Siglip2VisionModel(config), [torch.randn(2, 36, 192).half(), mask, grids]


def timm_vit(written_out=False):
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(112, 14, embed_dim=WIDTH, depth=LAYERS, num_heads=HEADS)
    for block in model.blocks:
        block.attn.fused_attn = not written_out
    return model, pixels()


def timm_swin():
    timm = pytest.importorskip("timm")
    return timm.models.SwinTransformer(112, embed_dim=144, depths=(2, 2), num_heads=(3, 6)), pixels()


def torchvision_swin():
    torchvision = pytest.importorskip("torchvision")
    return torchvision.models.SwinTransformer([4, 4], 144, [2, 2], [3, 6], [7, 7]), pixels(100, 112)


def open_clip_towers():
    open_clip = pytest.importorskip("open_clip")
    tower = {"layers": LAYERS, "width": WIDTH}
    model = open_clip.CLIP(
        64,
        tower | _IMAGE | {"head_width": WIDTH // HEADS},
        tower | {"heads": HEADS, "context_length": 21, "vocab_size": 100},
    )
    return model, [*pixels(), text(3)["input_ids"]]


class ServedLayer(nn.Module):
    """One QKV projection, one for gate and up, and a residual that is added by the next norm."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * 328), nn.Linear(328, WIDTH)

    def forward(self, branch, residual):
        residual = branch if residual is None else residual + branch
        packed = self.qkv(self.norms[0](residual))
        batch, length, _ = packed.shape
        q, k, v = (
            x.contiguous().view(batch, length, HEADS, -1).transpose(1, 2)
            for x in packed.split([WIDTH] * 3, dim=-1)
        )
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch * length, WIDTH)
        residual = residual + self.out(attended).view(batch, length, WIDTH)
        both = self.gate_up(self.norms[1](residual))
        return self.down(F.silu(both[..., :328]) * both[..., 328:]), residual


class TorchLayer(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first)

    def forward(self, branch, residual):
        residual = branch if residual is None else branch + residual
        normed = self.norm(residual)
        return self.attention(normed, normed, normed, need_weights=False)[0], residual


class Stack(nn.Module):
    def __init__(self, layer, *settings):
        super().__init__()
        self.layers = nn.ModuleList(layer(*settings) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        state = x, None
        for layer in self.layers:
            state = layer(*state)
        return self.norm(state[1] + state[0])


def stack(*settings):
    return Stack(*settings), [torch.randn(3, 25, WIDTH).half()]


# How to build each, its attention ops, and what is left inside its layers.
ENCODERS = {
    "vit": (vit, {"attention": LAYERS}, {}),
    "dinov2": (dinov2, {"attention": LAYERS, "linear_norm": 2 * LAYERS}, {}),
    "dinov2-swiglu": (lambda: dinov2(use_swiglu_ffn=True), {"gated_linear": LAYERS}, {}),
    "siglip2": (siglip2, {"attention": LAYERS + 1}, {}),
    "timm-vit": (timm_vit, {"attention": LAYERS, "linear_norm": 2 * LAYERS}, {}),
    "timm-vit-written-out": (lambda: timm_vit(True), {"attention": LAYERS}, {}),
    # Its shift mask is a buffer, whose values no pass may assume.
    "timm-swin": (timm_swin, {"window_attention": 2, "attention": 2, "patch_merge": 1}, None),
    "torchvision-swin": (torchvision_swin, {"window_attention": 4, "patch_merge": 1, "layer_norm": 1}, {}),
    "open-clip": (open_clip_towers, {"attention": 2 * LAYERS, "parallel_linear": 2 * LAYERS}, {}),
    "served": (lambda: stack(ServedLayer), {"attention": LAYERS, "gated_linear": LAYERS}, {}),
    "torch-batch-first": (lambda: stack(TorchLayer, True), {"attention": LAYERS, "layer_norm": 1}, {}),
    # Attention's result has its batch first, so each layer copies it.
    "torch-batch-second": (lambda: stack(TorchLayer, False), {"attention": LAYERS, "layer_norm": 1}, None),
}


def build(name, device="cpu"):
    model, inputs = ENCODERS[name][0]()
    return prepare(model, device), [x.to(device) for x in inputs]


@pytest.mark.parametrize("name", ENCODERS)
def test_every_layer_is_matched_and_gives_the_same_answer(name):
    (model, inputs), (_, ops, left) = build(name), ENCODERS[name]
    fast = rewritten(model)
    check(fast, model, *inputs)
    report = fast.report()
    assert report.coverage >= 0.97
    assert {op: report.ops[op] for op in ops} == ops
    assert left is None or left_in_layers(report) == left


@pytest.mark.parametrize("name", ["served", "torch-batch-first"])
def test_symbolic_batch(name):
    (model, (x,)), ops = build(name), ENCODERS[name][1]
    fast = rewritten(model)
    torch._dynamo.mark_dynamic(x, 0)
    check(fast, model, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(fast, model, torch.cat([x, x.flip(1)]))
    assert {op: fast.ops[op] for op in ops} == ops


def test_unmerged_adapter_leaves_the_rest_of_the_layer_fused():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "fc1"])
    model = prepare(peft.inject_adapter_in_model(config, models.build("CLIPTextModel")))
    fast = rewritten(model)
    check(fast, model, **text())
    report = fast.report()
    assert (
        report.coverage == 1 and report.ops["attention"] == LAYERS and report.ops["linear_norm"] == 2 * LAYERS
    )
    assert left_in_layers(report) == {"mul": 3 * LAYERS}  # each adapter's scaling


@pytest.mark.gpu
@pytest.mark.parametrize("name", ENCODERS)
def test_same_answer(name, launched):
    model, inputs = build(name, "cuda")
    check(compiled(model), model, *inputs)
    for kind in ("Attention", "Linear"):
        assert sum(kind in kernel.name for kernel in launched) >= LAYERS
