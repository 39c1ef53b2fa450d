"""Typed wrappers of `torch.ops.encfuse.*`. Importing this module defines the ops."""

from encfuse.ops.attention import attention
from encfuse.ops.attention_quantise import attention_quantise
from encfuse.ops.cast import cast
from encfuse.ops.gated_linear import gated_linear
from encfuse.ops.geglu import geglu
from encfuse.ops.layer_norm import layer_norm
from encfuse.ops.linear import linear
from encfuse.ops.linear_norm import linear_norm
from encfuse.ops.linear_quantise import linear_quantise
from encfuse.ops.masked_softmax import masked_softmax
from encfuse.ops.mlp import mlp
from encfuse.ops.parallel_linear import parallel_linear
from encfuse.ops.patch_embed import patch_embed
from encfuse.ops.patch_merge import patch_merge
from encfuse.ops.pool_tokens import pool_tokens
from encfuse.ops.qkv_heads import qkv_heads
from encfuse.ops.quantise import quantise
from encfuse.ops.quick_gelu import quick_gelu
from encfuse.ops.sandwich_norm import sandwich_norm
from encfuse.ops.self_attention import self_attention
from encfuse.ops.self_attention_quantise import self_attention_quantise
from encfuse.ops.window_attention import window_attention
from encfuse.ops.window_self_attention import window_self_attention

__all__ = [
    "attention",
    "attention_quantise",
    "cast",
    "gated_linear",
    "geglu",
    "layer_norm",
    "linear",
    "linear_norm",
    "linear_quantise",
    "masked_softmax",
    "mlp",
    "parallel_linear",
    "patch_embed",
    "patch_merge",
    "pool_tokens",
    "qkv_heads",
    "quantise",
    "quick_gelu",
    "sandwich_norm",
    "self_attention",
    "self_attention_quantise",
    "window_attention",
    "window_self_attention",
]
