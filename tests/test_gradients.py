"""Gradients, hooks and training mode."""

import copy
import itertools
import warnings

import torch
from models import compiled, widen
from serving import assert_way, batch_for, check_replayed, encoder, for_each, last_linear, mlp, rows
from torch import nn

from encfuse.testing import ERROR_RATIO, assert_same_answer, worst_row_error


def outputs_and_gradient(call, model, *args, **kwargs):
    """The gradient is that of all weights, as one row, for a fixed random direction of the outputs."""
    with torch.enable_grad():
        outputs = call(*args, **kwargs)
        result = (outputs if isinstance(outputs, torch.Tensor) else outputs.last_hidden_state).float()
        direction = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result.device)
        gradients = torch.autograd.grad((result * direction).sum(), list(model.parameters()))
    return outputs, torch.cat([gradient.flatten() for gradient in gradients])


def check_gradients(model, *args, **kwargs):
    wide_model = copy.deepcopy(model).float()
    eager = outputs_and_gradient(model, model, *args, **kwargs)
    wide = outputs_and_gradient(wide_model, wide_model, *widen(args), **widen(kwargs))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        fast = compiled(model)
        for _ in range(3):
            ours = outputs_and_gradient(fast, model, *args, **kwargs)
    assert len([warning for warning in caught if "torch.no_grad()" in str(warning.message)]) == 1
    with torch.no_grad():
        assert_same_answer(ours[0], eager[0], wide[0])
    assert worst_row_error(ours[1], wide[1]) <= ERROR_RATIO * worst_row_error(eager[1], wide[1]) < 0.5


@for_each()
def test_gradients_are_right_with_one_warning(family, quick_device):
    check_gradients(encoder(family, quick_device), **batch_for(family, quick_device))


def test_gradients_through_inductor_on_the_cpu():
    check_gradients(mlp("cpu"), rows("cpu"))


@for_each()
def test_frozen_tower_stays_fused_and_feeds_autograd(family, quick_device):
    tower = encoder(family, quick_device).requires_grad_(False)
    batches = [batch_for(family, quick_device) for _ in range(4)]
    head = nn.Linear(tower.config.hidden_size, 1, device=quick_device, dtype=tower.dtype)
    fast = compiled(tower)

    def gradient(features):
        # All forward passes come first, so a later one must leave what autograd saved of the others.
        loss = sum(head(x).float().square().mean() for x in features)
        return torch.autograd.grad(loss, head.weight)[0]

    with torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "encfuse")
        check_replayed(fast, tower, **batches[0])
        ours = gradient(fast(**inputs)[0] for inputs in batches)
        assert torch.equal(ours, gradient(fast(**inputs)[0].clone() for inputs in batches))
    assert ours.any()


@for_each()
def test_hooks_see_and_replace_inner_values(family, quick_device):
    model, inputs, seen = encoder(family, quick_device), batch_for(family, quick_device), {}

    def hook(_module, args, output):
        seen["hidden"] = args[0]
        return output.flip(-1)

    def call(function, inputs):
        return function(**inputs).last_hidden_state, seen.pop("hidden")

    last_linear(model).register_forward_hook(hook)  # a fused MLP would keep its input on chip
    eager, wide = call(model, inputs), call(copy.deepcopy(model).float(), widen(inputs))
    fast = compiled(model)
    for _ in range(3):
        assert_same_answer(call(fast, inputs), eager, wide)
    assert_way("replay", lambda inputs: call(fast, inputs), inputs)


def test_hook_added_later_is_seen_after_a_reset(quick_device):
    model, x = mlp(quick_device), rows(quick_device)
    fast = compiled(model)
    check_replayed(fast, model, x)
    model[0].register_forward_hook(lambda _module, _args, output: -output)
    torch.compiler.reset()
    check_replayed(fast, model, x)


@for_each()
def test_dropout_in_training_mode_is_kept(family, quick_device):
    rate = "attention_probs_dropout_prob" if family == "swin" else "attention_dropout"
    no_other_noise = {"drop_path_rate": 0.0} if family == "swin" else {}
    model, inputs = (
        encoder(family, quick_device, **{rate: 0.5}, **no_other_noise),
        batch_for(family, quick_device),
    )
    fast = compiled(model.train())
    outputs = [fast(**inputs)[0] for _ in range(4)]
    assert all(x.isfinite().all() for x in outputs)
    assert not any(torch.equal(*pair) for pair in itertools.pairwise(outputs))
    assert_way("direct", fast, **inputs)


def test_dropout_follows_the_mode(quick_device):
    model, x = mlp(quick_device).append(nn.Dropout(0.5)).eval(), rows(quick_device)
    fast = compiled(model)
    check_replayed(fast, model, x)
    model.train()
    assert all(0.4 < (fast(x) == 0).float().mean() < 0.6 for _ in range(3))
    check_replayed(fast, model.eval(), x)
