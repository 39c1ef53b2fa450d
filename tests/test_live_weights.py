"""A call uses the weights as they are at that moment."""

import copy

import peft
import pytest
import torch
from models import VOCABULARY, check, compiled, window_attentions
from serving import FAMILIES, assert_way, batch_for, check_replayed, encoder, for_each, last_linear, mlp, rows
from torch import nn
from torch.utils._pytree import tree_map_only

import encfuse
from encfuse.testing import randomise


def with_other_weights(model):
    return randomise(copy.deepcopy(model))


def add_to_data(model):
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)


def step_an_optimizer(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.02).step()
    model.zero_grad()


def load_in_place(model):
    model.load_state_dict(with_other_weights(model).state_dict())


def load_by_assignment(model):
    model.load_state_dict(with_other_weights(model).state_dict(), assign=True)


def swap_one_tensor(model):
    """The old tensor stays alive, so only the address tells that it is stale."""
    weight = last_linear(model).weight
    old, weight.data = weight.data, -weight.data
    return old


def replace_one_parameter(model):
    layer = last_linear(model)
    old, layer.weight = layer.weight, nn.Parameter(-layer.weight)
    return old


def offload_and_return(model):
    device = model.device
    randomise(model.cpu())
    torch.cuda.empty_cache()
    model.to(device)


def unmap_and_refill(model):
    """As FSDP does. The storages stay alive, and the first weight stays where it was."""
    moved = list(model.parameters())[1:]
    for parameter in moved:
        parameter.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    for parameter in reversed(moved):
        parameter.untyped_storage().resize_(parameter.nbytes)
    randomise(model)


CHANGES = (
    unmap_and_refill,
    add_to_data,
    step_an_optimizer,
    load_in_place,
    load_by_assignment,
    offload_and_return,
    swap_one_tensor,
    replace_one_parameter,
)


@for_each()
def test_next_call_sees_every_change(family, quick_device):
    model, inputs = encoder(family, quick_device), batch_for(family, quick_device)
    fast, kept = compiled(model), []
    check_replayed(fast, model, **inputs)
    for change in CHANGES:
        print(change.__name__)  # shown on failure
        kept.append(change(model))
        with torch.compiler.set_stance("fail_on_recompile"):
            check_replayed(fast, model, **inputs)


@for_each()
def test_instances_in_turn(family, quick_device):
    first, inputs = encoder(family, quick_device), batch_for(family, quick_device)
    # As two fine-tunings of one base do, this one shares all but one of its weights.
    sibling = copy.deepcopy(first, {id(x): x for x in (*first.parameters(), *first.buffers())})
    replace_one_parameter(sibling)
    pairs = [(compiled(model), model) for model in (first, with_other_weights(first), sibling)]
    for fast, model in 2 * pairs:
        check_replayed(fast, model, **inputs)


@for_each()
def test_change_of_dtype(family, quick_device):
    model, inputs = encoder(family, quick_device).half(), batch_for(family, quick_device)
    fast = compiled(model)
    check_replayed(fast, model, **inputs)
    if family == "swin":
        inputs["pixel_values"] = inputs["pixel_values"].bfloat16()
    check_replayed(fast, model.bfloat16(), **inputs)


def test_grown_vocabulary(quick_device):
    model, inputs = encoder("clip", quick_device), batch_for("clip", quick_device)
    fast = compiled(model)
    check_replayed(fast, model, **inputs)
    model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    inputs["input_ids"][:, 0] = VOCABULARY + 7
    check(fast, model, **inputs)  # the first of these may run unfused, to be traced anew
    check_replayed(fast, model, **inputs)


def test_weight_that_changes_shape_behind_dynamos_back(quick_device):
    model, x = mlp(quick_device), rows(quick_device)
    fast = compiled(model)
    check_replayed(fast, model, x)
    for parameter in model[2].parameters():
        parameter.data = parameter.data[:8].clone()
    check(fast, model, x)
    check_replayed(fast, model, x)


def test_any_mode_is_accepted_and_freezing_stays_off(device):
    model, x = mlp(device), rows(device)
    fast = compiled(model, mode="reduce-overhead")
    with torch._inductor.config.patch(freezing=True):
        check_replayed(fast, model, x)
        add_to_data(model)
        check_replayed(fast, model, x)


def add_lora(model):
    """Changes the model in place, and returns peft's wrapper of it."""
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and {"q_proj", "v_proj", "query", "value"} & set(name.split("."))
    ]
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)).eval()


@for_each()
def test_lora_added_and_removed(family, quick_device):
    model, inputs = encoder(family, quick_device), batch_for(family, quick_device)
    fast = compiled(model)
    check_replayed(fast, model, **inputs)
    adapted = add_lora(model)
    check_replayed(fast, model, **inputs)
    adapted.unload()
    check_replayed(fast, model, **inputs)


@for_each()
def test_lora_scaled_merged_and_unmerged(family, quick_device):
    model, inputs = encoder(family, quick_device), batch_for(family, quick_device)
    adapted = add_lora(model)
    fast = compiled(adapted)
    check_replayed(fast, model, **inputs)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", 2.5)
    check_replayed(fast, model, **inputs)  # Dynamo now passes the scale as an input
    adapted.merge_adapter()
    check_replayed(fast, model, **inputs)
    adapted.unmerge_adapter()
    check_replayed(fast, model, **inputs)


@pytest.mark.parametrize("family", FAMILIES)
def test_unmerged_lora_leaves_the_rest_fused(family):
    report = encfuse.explain(add_lora(encoder(family, "cpu")), **batch_for(family, "cpu"))
    assert report.coverage > 0.95 and report.ops["attention"] + window_attentions(report.ops)
    assert not [left for left in report.unfused if ".mlp" in left.module]


class Int8Weight(torch.Tensor):
    """Quantised as libraries do it: a wrapper that has a float dtype, and no memory of its own."""

    def __new__(cls, steps, scale):
        return cls._make_wrapper_subclass(cls, steps.shape, dtype=scale.dtype, device=steps.device)

    def __init__(self, steps, scale):
        self.steps, self.scale = steps, scale

    def __tensor_flatten__(self):
        return ["steps", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(**inner)

    def __repr__(self):
        return f"Int8Weight({tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].steps, args[0].scale)
        return func(*tree_map_only(cls, lambda x: x.steps * x.scale, args), **(kwargs or {}))


@for_each()
def test_quantised_weight_runs_unfused_and_the_report_says_so(family, quick_device):
    model, inputs = encoder(family, quick_device), batch_for(family, quick_device)
    layer = last_linear(model)
    scale = layer.weight.abs().amax(1, keepdim=True) / 100
    steps = (layer.weight / scale).round().to(torch.int8)
    layer.weight.copy_(steps * scale)
    plain = copy.deepcopy(model)
    layer.weight = nn.Parameter(Int8Weight(steps, scale), requires_grad=False)

    fast = compiled(model)
    check(fast, plain, **inputs)
    assert_way("direct", fast, **inputs)
    if quick_device == "cpu":
        (left,) = [left for left in encfuse.explain(model, **inputs).unfused if left.operator == "linear"]
        assert model.get_submodule(left.module) is layer and "tensor subclass" in left.reason
