"""Rewrite a Dynamo graph to call our ops: tidy, recognise, fuse."""

from torch.fx import Graph

from encfuse.passes import (
    activation,
    attention,
    freeze,
    in_place,
    layer_norm,
    linear,
    linear_norm,
    masked_softmax,
    parallel_linear,
    patch_embed,
    tidy,
)
from encfuse.passes.rewriter import Rewriter, Rule

RULES: tuple[Rule, ...] = (
    # Tidy.
    tidy.drop_identity,
    tidy.drop_unused_norm_type,
    # Recognise.
    attention.recognise_attention,
    masked_softmax.recognise_masked_softmax,
    patch_embed.recognise_patch_embed,
    linear.recognise_linear,
    layer_norm.recognise_layer_norm,
    # Fuse.
    patch_embed.fuse_class_token,
    patch_embed.fuse_positions,
    patch_embed.fuse_embedding_norm,
    linear.fuse_activation,
    linear.fuse_residual,
    linear_norm.fuse_linear_norm,
    parallel_linear.fuse_parallel_linear,
    activation.recognise_quick_gelu,
    # Tidy up.
    tidy.spell_out_restride,
    tidy.refresh_view,
)


def rewrite(graph: Graph) -> None:
    in_place.make_functional(graph)
    freeze.freeze(graph)
    rewriter = Rewriter(graph)
    for rule in RULES:
        rewriter.apply(rule)
