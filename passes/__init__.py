"""Rewrite a Dynamo graph to call our ops: tidy, recognise, fuse."""

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped, unused-ignore]
from torch.fx import Graph

from encfuse.ops.patch_embed import PatchEmbed
from encfuse.ops.patch_merge import PatchMerge
from encfuse.passes import (
    activation,
    attention,
    autocast,
    clipping,
    fp8,
    freeze,
    gated_linear,
    groups,
    in_place,
    layer_norm,
    linear,
    linear_norm,
    masked_softmax,
    mlp,
    multi_head,
    packed_rows,
    parallel_linear,
    patch_embed,
    patch_merge,
    picked_token,
    pool_tokens,
    precision,
    qkv_heads,
    reshapes,
    residual,
    rms_norm,
    sandwich_norm,
    self_attention,
    sizes,
    tidy,
    window_attention,
)
from encfuse.passes.rewriter import Rewriter, Rule
from encfuse.passes.settings import DEFAULTS, Settings

_CHANGE_TYPES = (groups.label, precision.widen_residual, precision.narrow_product, precision.narrow_norm)

RULES: tuple[Rule, ...] = (
    # Tidy.
    tidy.drop_unread,
    tidy.drop_identity,
    tidy.drop_unused_norm_type,
    autocast.spell_out_casts,
    autocast.hoist_cast,
    multi_head.decompose_multi_head,
    reshapes.cancel_transposes,
    # Recognise.
    linear.recognise_linear,
    layer_norm.recognise_layer_norm,
    rms_norm.recognise_rms_norm,
    layer_norm.fuse_cast,
    window_attention.recognise_window_attention,
    attention.share_mask_sum,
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
    # Do less, while each product and each norm is still an op of its own.
    *_CHANGE_TYPES,
    packed_rows.unless_packed(picked_token.compute_picked_token),
    fp8.use_fp8,
    fp8.fuse_quantise,
    # Fuse further.
    sandwich_norm.fuse_sandwich,
    mlp.fuse_mlp,
    mlp.fuse_projection,
    linear_norm.fuse_linear_norm,
    parallel_linear.fuse_parallel_linear,
    activation.recognise_quick_gelu,
    packed_rows.pack_rows,
    self_attention.fuse_self_attention,
    self_attention.fuse_window_self_attention,
    fp8.fuse_attention_quantise,
    # Tidy up.
    autocast.gather_casts,
    tidy.spell_out_restride,
    tidy.refresh_view,
)


def _idle_rules(graph: Graph, settings: Settings) -> set[Rule]:
    idle = set[Rule](() if autocast.is_used_in(graph) else autocast.RULES)
    if settings.precision == DEFAULTS.precision:
        return idle | {*_CHANGE_TYPES, fp8.use_fp8, fp8.fuse_quantise, fp8.fuse_attention_quantise}
    return idle - {autocast.gather_casts}


def rewrite(graph: Graph, settings: Settings = DEFAULTS) -> None:
    sizes.fix_image_sizes(graph)
    sizes.fold_sizes(graph)
    tidy.drop_idle_dropout(graph)
    tidy.detach_new_zeros(graph)
    in_place.make_functional(graph)
    freeze.freeze(graph)
    rewriter = Rewriter(graph, settings)
    idle = _idle_rules(graph, settings)
    # The rules run thousands of small tensor ops. On a busy machine, each would wait for its slowest thread.
    # Unlike `torch.set_num_threads`, this leaves the program's other threads alone.
    with threadpool_limits(1, user_api="openmp"):
        for rule in RULES:
            if rule not in idle:
                rewriter.apply(rule)
