"""Launch every kernel template, for compute-sanitizer. Give the slow racecheck and synccheck `--few`."""

import argparse
import functools
import re
from unittest import mock

import torch
from builders import arguments
from random_calls import random_call, seeds
from samples import ALL, SMALL, sample
from serving import launched_kernels

from encfuse.ops import copies, driver, recording

H100, TINY = 132, 4
"""Multiprocessors. With few, a small call takes the kernels for many rows, and goes round their loops."""


def form(kernel):
    """A kernel without what leaves the dealings of its threads alone: widths, activation, fp16 or bf16."""
    name = re.sub(r"Activation::\w+|\b\d{2,}\b", "", kernel.type_name).replace("bf16", "f16")
    return name if name.startswith(("Linear", "Attention", "Mlp")) else re.sub(r"\b\d\b", "", name)


def planned_for(multiprocessors):
    recording.forget()
    return mock.patch.object(driver, "multiprocessors", lambda _: multiprocessors)


def kernels_of(make, multiprocessors):
    with planned_for(multiprocessors):
        return make("meta")[0].kernels()


def _sample(name, device):
    return (call := sample(name, device)), arguments(call)


def _work(make):
    call, _ = make("meta")
    return call.flops() + 100 * sum(tensor.numel() for tensor in call.tensors())


def all_calls():
    """Pairs of a function that makes a call on a device, and the multiprocessors for which to plan it."""
    makers = [functools.partial(_sample, name) for name in ALL]
    makers += [functools.partial(random_call, seed) for seed in seeds(400)]
    return [(make, H100) for make in makers]


def few_calls():
    """The small samples on a tiny GPU, and then the least work that reaches each other form."""
    chosen = [(functools.partial(_sample, name), TINY) for name in SMALL]
    others = [(make, count) for make in sorted(dict(all_calls()), key=_work) for count in (TINY, H100)]
    wanted = forms(all_calls()) - forms(chosen)
    for call in others:
        if reached := wanted & forms([call]):
            chosen.append(call)
            wanted -= reached
    return chosen


def forms(calls):
    return {form(kernel) for call in calls for kernel in kernels_of(*call)}


def copy_odd_sizes():
    """Only a replay launches this kernel, and the sanitizer's allocator allows no replay."""
    sizes = (8192, 0), (4099, 0), (777, 3), (1, 0)
    sources = [torch.ones(size + skip, dtype=torch.uint8, device="cuda")[skip:] for size, skip in sizes]
    results = [torch.empty_like(source) for source in sources]
    with driver.OnDevice(0):
        [(launch, _)] = copies.launches([(x.data_ptr(), len(x)) for x in sources], 0)
        launch.params.destinations = tuple(map(torch.Tensor.data_ptr, results))
        launch.start(driver.current_stream(0))
    assert all(map(torch.equal, sources, results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--few", action="store_true")
    calls = few_calls() if parser.parse_args().few else all_calls()
    with launched_kernels() as launched:
        for make, multiprocessors in calls:
            call, operands = make("cuda")
            with planned_for(multiprocessors):
                call.overload(*operands)
        copy_odd_sizes()
    torch.cuda.synchronize()
    print(f"ran {len(calls)} calls: {len(set(launched))} kernels of {len(set(map(form, launched)))} forms")


if __name__ == "__main__":
    main()
