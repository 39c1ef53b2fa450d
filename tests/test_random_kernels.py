"""Every kernel against its reference, on random calls. `RANDOM_KERNELS` says how many."""

import pytest
import sanitize
import torch
from random_calls import meta_calls, random_call, seeds
from references import defined_values, exact_result, fp8_allowance
from serving import launched_kernels
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from encfuse.ops.op import OPS
from encfuse.passes.nodes import tensors_in
from encfuse.testing import ERROR_RATIO, MIN_ROWS, worst_row_error

CALLS_PER_TEST = 100


def results(call, scattered):
    """For each output: ours, PyTorch's in the same dtype, and PyTorch's in fp64, as rows."""
    with launched_kernels() as launched:
        ours = call.overload(*scattered)
    assert launched and set(launched) <= call.kernels()
    # cuDNN would compile a kernel for every shape.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        outputs = ours, call.reference(), exact_result(call)
    triples = zip(*(defined_values(call, output) for output in outputs), strict=True)
    return [[x.reshape(-1, x.shape[-1]) for x in three] for three in triples]


def check_call(seed):
    torch.manual_seed(seed)
    draws = [results(*random_call(seed, "cuda"))]
    while len(draws) * len(draws[0][0][0]) < MIN_ROWS:  # a call of few rows is repeated with new values
        draws.append(results(*random_call(seed, "cuda")))
    for index, output in enumerate(zip(*draws, strict=True)):
        ours, plain, exact = map(torch.cat, zip(*output, strict=True))
        error, usual = worst_row_error(ours, exact), worst_row_error(plain, exact)
        if not error - fp8_allowance(random_call(seed, "meta")[0]) <= ERROR_RATIO * usual < 0.5:
            raise AssertionError(f"output {index} errs by {error:.2e}, and PyTorch by {usual:.2e}")


def described(seed):
    call, scattered = random_call(seed, "meta")
    layouts = tree_map_only(torch.Tensor, lambda x: f"{tuple(x.shape)}:{x.stride()}", scattered)
    return f"seed {seed}, {call.name} in {tensors_in(call.allocate())[0].dtype} of {layouts}"


@pytest.mark.gpu
@pytest.mark.parametrize("first", seeds()[::CALLS_PER_TEST])
def test_kernels_match_their_references(first, nan_filled):
    faults = []
    for seed in range(first, min(first + CALLS_PER_TEST, seeds().stop)):
        try:
            check_call(seed)
        except (AssertionError, RuntimeError, ValueError) as fault:
            faults.append(f"{str(fault)[:200]}: {described(seed)}")
    torch.cuda.empty_cache()
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def test_calls_are_well_formed_and_reach_every_op():
    calls = meta_calls(200)
    for call in calls:
        call.check()
    assert {type(call) for call in calls} == set(OPS.values())


def test_few_calls_for_the_sanitizer_reach_every_form_of_kernel():
    few, every = sanitize.few_calls(), sanitize.all_calls()
    assert sanitize.forms(few) >= sanitize.forms(every) and len(few) < len(every) / 3
