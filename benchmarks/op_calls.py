"""The host's time for a direct call of each op: `python -m benchmarks.op_calls`."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from encfuse import ops

_CALLS, _ROUNDS = 200, 9  # few enough calls that the queue of launches never fills


def calls(batch: int) -> dict[str, partial[Any]]:
    """On captions of 77 tokens, or small images of 196."""

    def r(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.float16)

    x, image, gain, weight = r(batch, 77, 768), r(batch, 196, 96), r(768), r(768, 768)
    three, index = [r(768, 768) for _ in range(3)], torch.zeros(49, 49, dtype=torch.long, device="cuda")
    return {
        "linear": partial(ops.linear, x, weight, gain, "gelu"),
        "linear_norm": partial(ops.linear_norm, x, weight, gain, r(batch, 77, 768), r(768), r(768)),
        "parallel_linear": partial(ops.parallel_linear, x, three, [r(768) for _ in three]),
        "gated_linear": partial(ops.gated_linear, [x], three[:2], [None, None], []),
        "qkv_heads": partial(
            ops.qkv_heads, [x], three, [None] * 3, [], [r(64), r(64), None], 1e-6, *r(2, batch, 77, 64)
        ),
        "mlp": partial(ops.mlp, image, r(384, 96), r(384), "gelu", r(96, 384), r(96)),
        "layer_norm": partial(ops.layer_norm, x, gain, r(768)),
        "sandwich_norm": partial(ops.sandwich_norm, x, [], [], gain, 1e-6, r(batch, 77, 768)),
        "attention": partial(ops.attention, *r(3, batch, 12, 77, 64)),
        "window_attention": partial(
            ops.window_attention, *r(3, batch, 196, 96), r(169, 3), index, 14, 14, 7, [3, 3]
        ),
        "self_attention": partial(ops.self_attention, x, three, [r(768) for _ in three], 12),
        "window_self_attention": partial(
            ops.window_self_attention, image, [r(288, 96)], [r(288)], r(169, 3), index, 14, 14, 7, [3, 3]
        ),
        "patch_embed": partial(ops.patch_embed, r(batch, 3, 224, 224), r(768, 3, 16, 16), gain),
        "patch_merge": partial(ops.patch_merge, image, 14, 14),
        "pool_tokens": partial(
            ops.pool_tokens, x, index.new_zeros(batch, 77) + torch.arange(77, device=x.device) % 9, 9
        ),
        "cast": partial(ops.cast, [x], torch.bfloat16),
        "masked_softmax": partial(ops.masked_softmax, r(batch, 12, 77, 77), r(77, 77)),
        "quick_gelu": partial(ops.quick_gelu, x),
        "geglu": partial(ops.geglu, x),
        "quantise": partial(ops.quantise, x),
        "attention_quantise": partial(ops.attention_quantise, *r(3, batch, 12, 77, 64)),
        "self_attention_quantise": partial(
            ops.self_attention_quantise, x, three, [r(768) for _ in three], 12
        ),
        "linear_quantise": partial(ops.linear_quantise, x, [weight], [gain], "gelu"),
    }


def _microseconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / _CALLS


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a GPU")
    ours = calls(1)
    print(f"{'Microseconds':24} encfuse.ops  torch.ops")
    for name, call in {"F.linear, for scale": partial(F.linear, *ours["linear"].args[:3]), **ours}.items():
        forms = [call, partial(getattr(torch.ops.encfuse, name, call.func), *call.args)]
        typed, dispatched = (statistics.median(_microseconds(x) for _ in range(_ROUNDS)) for x in forms)
        print(f"{name:24} {typed:11.1f} {dispatched:10.1f}", flush=True)


if __name__ == "__main__":
    main()
