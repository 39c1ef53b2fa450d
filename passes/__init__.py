"""Rewrite a Dynamo graph to call our ops: tidy, recognise, fuse."""

from torch.fx import Graph

from encfuse.ops.patch_embed import PatchEmbed
from encfuse.ops.patch_merge import PatchMerge
from encfuse.passes import (
    activation,
    attention,
    clipping,
    freeze,
    gated_linear,
    in_place,
    layer_norm,
    linear,
    linear_norm,
    masked_softmax,
    mlp,
    multi_head,
    parallel_linear,
    patch_embed,
    patch_merge,
    pool_tokens,
    qkv_heads,
    reshapes,
    residual,
    rms_norm,
    sandwich_norm,
    sizes,
    tidy,
    window_attention,
)
from encfuse.passes.rewriter import Rewriter, Rule

RULES: tuple[Rule, ...] = (
    # Tidy.
    tidy.drop_unread,
    multi_head.decompose_multi_head,
    reshapes.cancel_transposes,
    tidy.drop_identity,
    tidy.drop_unused_norm_type,
    # Recognise.
    linear.recognise_linear,
    layer_norm.recognise_layer_norm,
    rms_norm.recognise_rms_norm,
    window_attention.recognise_window_attention,
    reshapes.add_before_reshape,
    attention.recognise_attention,
    masked_softmax.recognise_masked_softmax,
    patch_embed.recognise_patch_embed,
    patch_merge.recognise_patch_merge,
    pool_tokens.recognise_pooling,
    # Fuse.
    patch_embed.fuse_class_token,
    patch_embed.fuse_positions,
    layer_norm.fuse_into_producer(PatchEmbed),
    layer_norm.fuse_into_producer(PatchMerge),
    qkv_heads.fuse_qkv_heads,
    clipping.fuse_attention_clip,
    gated_linear.fuse_gate,
    linear.fuse_activation,
    residual.fuse_residual,
    reshapes.sink_reshape,
    sandwich_norm.fuse_sandwich,
    mlp.fuse_mlp,
    linear_norm.fuse_linear_norm,
    parallel_linear.fuse_parallel_linear,
    activation.recognise_quick_gelu,
    # Tidy up.
    tidy.spell_out_restride,
    tidy.refresh_view,
)


def rewrite(graph: Graph) -> None:
    sizes.fix_image_sizes(graph)
    sizes.fold_sizes(graph)
    tidy.drop_idle_dropout(graph)
    tidy.detach_new_zeros(graph)
    in_place.make_functional(graph)
    freeze.freeze(graph)
    rewriter = Rewriter(graph)
    for rule in RULES:
        rewriter.apply(rule)
