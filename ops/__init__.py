"""Typed wrappers of `torch.ops.encfuse.*`. Importing this module defines the ops."""

from encfuse.ops.attention import attention
from encfuse.ops.layer_norm import layer_norm
from encfuse.ops.linear import linear
from encfuse.ops.linear_norm import linear_norm
from encfuse.ops.masked_softmax import masked_softmax
from encfuse.ops.parallel_linear import parallel_linear
from encfuse.ops.patch_embed import patch_embed
from encfuse.ops.quick_gelu import quick_gelu

__all__ = [
    "attention",
    "layer_norm",
    "linear",
    "linear_norm",
    "masked_softmax",
    "parallel_linear",
    "patch_embed",
    "quick_gelu",
]
