"""Each rule, with near misses that must not fuse. Every case must also give the same answer."""

import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from models import build, rewritten, text

import encfuse
from encfuse.ops.op import OPS
from encfuse.testing import assert_same_answer

WIDTH = 272  # too wide for the fused MLP


def half(*shape, scale=1.0):
    return (torch.randn(shape) * scale).half()


def run(function, *args):
    """Check the answer and the inputs' fate, and return the ops that were made."""

    def call(f, widen=False):
        copies = [x.float() if widen and x.is_floating_point() else x.clone() for x in args]
        return f(*copies), [x for x in copies if x.dim() > 1 and x.is_floating_point()]

    fast = rewritten(function)
    assert_same_answer(call(fast), call(function), call(function, widen=True))
    return dict(fast.ops), fast.graphs[-1]


def leftovers(graph):
    return [str(getattr(x.target, "__name__", x.target)) for x in encfuse.analysis.leftovers(graph)]


def linear_operands():
    return half(70, WIDTH), half(WIDTH, WIDTH, scale=WIDTH**-0.5), half(WIDTH)


def test_text_layer():
    fast = rewritten(build("CLIPTextModel", num_hidden_layers=1))
    fast(**text())
    calls = [
        f"{call.name}({', '.join(name for name, x in vars(call).items() if torch.is_tensor(x) or x is True)})"
        for call in encfuse.analysis.op_calls(fast.graphs[0])
    ]
    assert_expected_inline(
        "\n".join(calls),
        """\
layer_norm(input, weight, bias, centred)
parallel_linear(input)
attention(query, key, value, causal, key_mask)
linear_norm(input, weight, bias, residual, norm_weight, norm_bias)
linear(input, weight, bias)
linear_norm(input, weight, bias, residual, norm_weight, norm_bias)""",
    )


ACTIVATIONS = {
    "quick_gelu": lambda x: torch.sigmoid(x * 1.702) * x,
    "silu": lambda x: x * x.sigmoid(),
    "relu": lambda x: F.relu(x, inplace=True),
    "gelu": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "gelu_tanh": lambda x: (
        0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
    ),
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activation_is_read_from_its_arithmetic(kind):
    _, graph = run(lambda x, w, b: ACTIVATIONS[kind](F.linear(x, w, b)), *linear_operands())
    (call,) = encfuse.analysis.op_calls(graph)
    assert call.activation == kind and not leftovers(graph)


def other_constant(x, w, b):
    y = F.linear(x, w, b)
    return y * torch.sigmoid(1.7 * y)


def activation_input_is_read(x, w, b):
    y = F.linear(x, w, b)
    return y, y * torch.sigmoid(1.702 * y)


def branch_is_read(x, w, b):
    y = F.linear(x, w, b)
    return y, x + y


def added_in_place(x, w, b):
    y = F.linear(x, w, b)
    y.add_(x)
    y += x
    return y


def added_in_place_behind_a_view(x, w, b):
    y = F.linear(x, w, b)
    view = y[:64]
    y.add_(x)
    return view


def operand_is_overwritten(x, w, b):
    y = F.linear(x, w, b)
    x.mul_(2)
    return y + x


def weight_is_overwritten_between_projections(x, w, b):
    other = w * 2
    first = F.linear(x, w, b)
    other[:8] = 0
    return first, F.linear(x, other, b)


def input_is_written_through_dropout(x, w, b):
    y = F.linear(x, w, b)
    F.dropout(x, training=False).mul_(2)
    return y + x


LINEAR_CASES = {
    "residual": (lambda x, w, b: x + F.linear(x, w, b), {"linear": 1}, []),
    "residual of another shape": (
        lambda x, w, b: F.layer_norm(x.view(7, 10, -1) + F.linear(x, w).view(7, 10, -1), (WIDTH,)),
        {"linear_norm": 1},
        [],
    ),
    "rows are recut": (
        lambda x, w, b: F.layer_norm(x.view(35, -1) + F.linear(x, w).view(35, -1), (2 * WIDTH,)),
        {"linear": 1, "layer_norm": 1},
        ["add"],
    ),
    "overwritten by a copy": (lambda x, w, b: F.linear(x, w).copy_(F.linear(x, w.T)) + x, {"linear": 1}, []),
    "gain": (lambda x, w, b: F.layer_norm(x + b * F.linear(x, w), (WIDTH,)), {"linear_norm": 1}, []),
    "gain by row": (lambda x, w, b: x + F.linear(x, w) * x[:, :1], {"linear": 1}, ["mul", "add"]),
    "gained branch is read": (
        lambda x, w, b: (y := F.linear(x, w) * b, x + y),
        {"linear": 1},
        ["mul", "add"],
    ),
    "scaled residual": (lambda x, w, b: torch.add(x, F.linear(x, w, b), alpha=2), {"linear": 1}, ["add"]),
    "broadcast addend": (lambda x, w, b: F.linear(x, w) + b, {"linear": 1}, ["add"]),
    "transposed residual": (
        lambda x, w, b: x.T.contiguous().T + F.linear(x, w),
        {"linear": 1},
        ["contiguous"] * 2,
    ),
    "other constant": (other_constant, {"linear": 1}, ["mul", "sigmoid", "mul"]),
    "activation's input is read": (activation_input_is_read, {"linear": 1, "quick_gelu": 1}, []),
    "branch is read": (branch_is_read, {"linear": 1}, ["add"]),
    "in place": (added_in_place, {"linear": 1}, ["add"]),
    "in place before a view": (lambda x, w, b: F.linear(x, w).add_(x)[:64], {"linear": 1}, []),
    "in place behind a view": (added_in_place_behind_a_view, {}, ["linear", "add_"]),
    "operand overwritten": (operand_is_overwritten, {}, ["linear", "mul_", "add"]),
    "written through dropout": (input_is_written_through_dropout, {}, ["linear", "mul_", "add"]),
    "weight overwritten": (
        weight_is_overwritten_between_projections,
        {"linear": 1},
        ["mul", "setitem", "linear"],
    ),
    "two projections": (lambda x, w, b: (F.linear(x, w), F.linear(x, w, b)), {"parallel_linear": 1}, []),
    "norm": (lambda x, w, b: F.layer_norm(F.linear(x, w), (WIDTH,), b, None, 0.3), {"linear_norm": 1}, []),
    "norm of activation": (
        lambda x, w, b: F.layer_norm(F.gelu(F.linear(x, w)), (WIDTH,)),
        {"linear": 1, "layer_norm": 1},
        [],
    ),
    "norm of two dimensions": (lambda x, w, b: F.layer_norm(x, x.shape), {}, ["layer_norm"]),
    "norm then residual": (lambda x, w, b: x + F.layer_norm(x, (WIDTH,), b), {"layer_norm": 1}, []),
    "odd width": (lambda x, w, b: F.linear(x, w[:10]), {}, ["linear"]),
}


@pytest.mark.parametrize("case", LINEAR_CASES)
def test_linear_rules(case):
    function, ops, left = LINEAR_CASES[case]
    made, graph = run(function, *linear_operands())
    assert (made, leftovers(graph)) == (ops, left)


def test_training_dropout_is_kept():
    fast = rewritten(lambda x, w, b: x + F.dropout(F.linear(x, w, b), 0.5, training=True))
    operands = linear_operands()
    assert not torch.equal(fast(*operands), fast(*operands))


def rms(x, eps=1e-6, dim=-1):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(dim, keepdim=True) + eps)).to(x.dtype)


def halves(x, w, b, gate_first, activation=F.silu):
    gate, up = F.linear(x, w, b).chunk(2, dim=-1)[:: 1 if gate_first else -1]
    return activation(gate) * up


GATED_CASES = {
    "rms, weighted after the cast": (lambda x, w, b: b * rms(x, 0.1), {"layer_norm": 1}),
    "rms, built in": (lambda x, w, b: F.rms_norm(x, (WIDTH,), b, 0.1), {"layer_norm": 1}),
    "rms down the columns": (lambda x, w, b: rms(x, dim=0), {}),
    "rms of another tensor": (
        lambda x, w, b: x * torch.rsqrt((x + 1).pow(2).mean(-1, keepdim=True) + 0.1),
        {},
    ),
    "sandwich": (lambda x, w, b: rms(x + rms(x * 2)), {"sandwich_norm": 1}),
    "two projections": (lambda x, w, b: F.linear(x, w) * F.gelu(F.linear(x, w.T, b)), {"gated_linear": 1}),
    "gate first": (lambda x, w, b: halves(x, w, b, True), {"gated_linear": 1}),
    "gate second": (lambda x, w, b: halves(x, w, b, False, F.gelu), {"gated_linear": 1}),
    "no projection": (lambda x, w, b: x[:, :136] * F.gelu(x[:, 136:], approximate="tanh"), {"geglu": 1}),
    "no projection, gate first": (lambda x, w, b: x[:, 136:] * F.gelu(x[:, :136]), {}),
    "interleaved": (lambda x, w, b: x[:, ::2] * F.gelu(x[:, 1::2]), {}),
}


@pytest.mark.parametrize("case", GATED_CASES)
def test_rms_and_gate_rules(case):
    function, ops = GATED_CASES[case]
    assert run(function, *linear_operands())[0] == ops


def test_unclipped_reader_of_a_sandwich():
    def function(x, lower, upper):
        normed = rms(x + rms(x.clamp(lower, None)))
        return normed, normed.clamp(None, upper)

    made, graph = run(function, half(70, WIDTH), torch.tensor(-1.0).half(), torch.tensor(0.5).half())
    assert (made, leftovers(graph)) == ({"sandwich_norm": 1}, ["clamp"])


@pytest.mark.parametrize("backwards", [False, True])
def test_rotation_has_one_direction(backwards):
    def function(x, weights, cos, sin):
        def rotate(heads):
            first, second = heads.chunk(2, -1)
            turned = torch.cat([-first, second] if backwards else [-second, first], -1)
            return heads * cos[:, :, None] + turned * sin[:, :, None]

        q, k, v = (rms(F.linear(x, w).view(2, 40, 2, 32)) for w in weights.unbind())
        return SDPA(*(y.transpose(1, 2) for y in (rotate(q), rotate(k), v)))

    made, _ = run(function, half(2, 40, 64), half(3, 64, 64, scale=0.1), *half(2, 2, 40, 32, scale=0.7))
    assert ("qkv_heads" in made) != backwards


def written_out(q, k, v, *masks):
    scores = q @ k.transpose(-1, -2) / 4
    for mask in masks:
        scores = scores + mask
    return scores.softmax(-1) @ v


def positions(q):
    index = torch.arange(q.shape[2])
    return index[:, None], index[None, :]


def lowest_unless(visible, q):
    return torch.where(visible, torch.zeros((), dtype=q.dtype), torch.finfo(q.dtype).min)


SDPA = F.scaled_dot_product_attention
ATTENTION_CASES = {
    "causal flag": (lambda q, k, v, m, b: SDPA(q, k, v, is_causal=True), {"causal"}),
    "causal by comparison": (
        lambda q, k, v, m, b: SDPA(q, k, v, positions(q)[0] >= positions(q)[1]),
        {"causal"},
    ),
    "anticausal": (lambda q, k, v, m, b: SDPA(q, k, v, positions(q)[0] <= positions(q)[1]), {"bias"}),
    "offset diagonal": (
        lambda q, k, v, m, b: SDPA(q, k, v, positions(q)[0] + 1 >= positions(q)[1]),
        {"bias"},
    ),
    "key mask": (lambda q, k, v, m, b: SDPA(q, k, v, m[:, None, None, :]), {"key_mask"}),
    "query mask": (lambda q, k, v, m, b: SDPA(q, k, v, (m | True)[:, None, :, None]), {"bias"}),
    "additive key mask": (
        lambda q, k, v, m, b: written_out(q, k, v, lowest_unless(m[:, None, None], q)),
        {"key_mask"},
    ),
    "weak mask": (
        lambda q, k, v, m, b: written_out(q, k, v, torch.where(m[:, None, None], q.new_zeros(()), -2.0)),
        {"bias"},
    ),
    "sum of masks": (
        lambda q, k, v, m, b: written_out(q, k, v, b, lowest_unless(m[:, None, None], q)),
        {"bias"},
    ),
}


def attention_operands():
    key_mask = torch.arange(20) < torch.tensor([[20], [7]])
    return *half(3, 2, 3, 20, 32), key_mask, half(3, 20, 20)


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention_masks(case):
    function, expected = ATTENTION_CASES[case]
    _, graph = run(function, *attention_operands())
    (call,) = encfuse.analysis.op_calls(graph)
    present = {"causal": call.causal, "key_mask": call.key_mask is not None, "bias": call.bias is not None}
    assert {name for name in present if present[name]} == expected


@pytest.mark.parametrize("interleaved", [False, True])
def test_copies_of_a_packed_projection_go_if_their_rows_are_whole(interleaved):
    def function(packed):
        parts = packed.unflatten(-1, (-1, 3)).unbind(-1) if interleaved else packed.chunk(3, -1)
        return SDPA(*(x.contiguous().view(2, 20, 2, 32).transpose(1, 2) for x in parts))

    assert leftovers(run(function, half(2, 20, 192))[1]) == ["contiguous"] * 3 * interleaved


@pytest.mark.parametrize("other_shape", [False, True])
def test_mask_added_to_a_view_of_the_scores(other_shape):
    def function(q, k, v, _, bias):
        scores = (q @ k.transpose(-1, -2)).view(3, 2, 20, 20) + bias[:, None]
        return scores.view(v.shape[0], -1, 20, 20).softmax(-1) @ v

    q, k, v, *masks = attention_operands()
    made, _ = run(function, q / 4, k, v.view(6, 1, 20, 32) if other_shape else v, *masks)
    assert ("attention" in made) != other_shape


def test_attention_whose_weights_are_read():
    def function(q, k, v, _, bias):
        weights = F.softmax(q @ k.transpose(2, 3) * 0.2 + bias, dim=-1, dtype=torch.float32).to(q.dtype)
        return weights, weights @ v

    assert run(function, *attention_operands())[0] == {"masked_softmax": 1}


def test_softmax_over_queries_is_not_attention():
    assert run(lambda q, k, v, m, b: (q @ k.mT + b).softmax(-2) @ v, *attention_operands())[0] == {}


@pytest.mark.parametrize(("stride", "padding", "fuses"), [(8, 0, True), (4, 0, False), (8, 1, False)])
def test_only_whole_patches_are_embedded(stride, padding, fuses):
    def function(pixels, weight):
        return F.conv2d(pixels, weight, None, stride, padding).flatten(2).transpose(1, 2)

    assert run(function, half(2, 3, 64, 48), half(16, 3, 8, 8, scale=0.1))[0] == (
        {"patch_embed": 1} if fuses else {}
    )


@pytest.mark.parametrize("across_first", [False, True])
def test_patches_merge_in_one_order_only(across_first):
    corners = [(y, x) if across_first else (x, y) for y in (0, 1) for x in (0, 1)]
    made, _ = run(lambda image: torch.cat([image[:, y::2, x::2] for y, x in corners], -1), half(2, 12, 12, 8))
    assert made == ({} if across_first else {"patch_merge": 1})


@pytest.mark.parametrize("across_first", [False, True])
def test_patches_merge_by_a_reshape_too(across_first):
    order = (0, 1, 3, 2, 4, 5) if across_first else (0, 1, 3, 4, 2, 5)
    made, _ = run(lambda image: image.view(2, 6, 2, 6, 2, 8).permute(order).flatten(3), half(2, 12, 12, 8))
    assert made == ({} if across_first else {"patch_merge": 1})


@pytest.mark.parametrize("own_residual", [True, False])
def test_narrow_mlp_needs_its_own_input_as_residual(own_residual):
    def function(x, other, up, down):
        return (x if own_residual else other) + F.linear(F.gelu(F.linear(F.layer_norm(x, (32,)), up)), down)

    made, _ = run(function, half(70, 32), half(70, 32), half(64, 32, scale=0.2), half(32, 64, scale=0.1))
    assert made == ({"mlp": 1} if own_residual else {"layer_norm": 1, "linear": 2})


@torch.library.custom_op("test_passes::log", mutates_args=())
def log(x: torch.Tensor) -> None:
    pass


log.register_fake(lambda x: None)


@pytest.mark.parametrize("logs", [False, True])
def test_an_op_without_a_result_is_not_replayed(logs):
    def function(x, w, b):
        if logs:
            log(x)
        return F.linear(x, w, b)

    obstacle = encfuse.analysis.replay_obstacle(run(function, *linear_operands())[1])
    assert "test_passes.log" in obstacle if logs else obstacle is None


def test_only_ops_are_left_as_new_targets():
    _, graph = run(LINEAR_CASES["transposed residual"][0], *linear_operands())
    functions = [node.target for node in graph.nodes if node.op == "call_function" and node.target not in OPS]
    assert not [f for f in functions if f.__module__.startswith("encfuse")]
