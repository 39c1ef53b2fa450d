"""Threads, streams, captures and devices."""

import contextlib
import copy
import functools
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver as cu
from models import check, compiled
from serving import (
    FAMILIES,
    after_launches,
    assert_way,
    batch_for,
    check_replayed,
    encoder,
    first_arguments,
    launched_kernels,
    mlp,
    rows,
    run_alone,
    same_bits,
    warm,
    with_any_batch,
)
from torch.utils.data import DataLoader

gpu = pytest.mark.gpu
THREADS, CALLS = 8, 10_000


def at_once(*functions):
    """Run each in a thread of its own, and return their results."""
    start = threading.Barrier(len(functions))

    def run(function):
        start.wait()
        with torch.no_grad():
            return function()

    with ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(run, functions))


@gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_every_thread_gets_its_own_answer(family):
    model = encoder(family, "cuda")
    batches = [[batch_for(family, "cuda", size) for size in (4, 5, 7)] for _ in range(THREADS)]
    # A twin gives the answers, so that the model's own captures happen among the threads.
    twin = compiled(copy.deepcopy(model))
    check(twin, model, **with_any_batch(batches[0][0]))
    work = [[(inputs, twin(**inputs)[0]) for inputs in own] for own in batches]
    torch.cuda.synchronize()
    fast = compiled(model)

    def count_wrong(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            wrong = torch.zeros((), dtype=torch.long, device="cuda")
            for call in range(CALLS // THREADS):
                inputs, expected = work[index][(index + call) % 3]
                wrong += (fast(**inputs)[0] != expected).any()
            return wrong.item()

    with first_arguments(cu, "cuGraphLaunch") as replays:
        wrong = at_once(*(functools.partial(count_wrong, index) for index in range(THREADS)))
    assert wrong == [0] * THREADS
    assert len(replays) > 0.9 * CALLS


def test_threads_find_the_graphs_that_exist(quick_device):
    fast, inputs = compiled(mlp(quick_device), dynamic=False), [rows(quick_device, n) for n in (1, 2, 3)]
    expected = [fast(x) for x in inputs]

    def serve(first):
        return all(torch.equal(fast(inputs[at % 3]), expected[at % 3]) for at in range(first, first + 300))

    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(at_once(*(functools.partial(serve, first) for first in range(THREADS))))


@torch._functorch.config.patch(enable_autograd_cache=False)  # a hit would leave nothing to trace
def test_threads_compile_while_another_serves(device):
    model, x = mlp(device)[::2], rows(device)  # bare products, for which Inductor needs no C++
    fast, compiled_ones = warm(model, x), []
    expected = fast(x)

    def compile_and_check(function):
        try:
            assert torch.allclose(compiled(function)(x), function(x), atol=0.03)
        finally:
            compiled_ones.append(function)

    def serve():
        while len(compiled_ones) < 2:
            assert torch.equal(fast(x), expected)
            time.sleep(0.005)

    at_once(
        lambda: compile_and_check(lambda x: model(model(model(x)))),
        lambda: compile_and_check(lambda x: model(model(x))),
        serve,
    )
    assert_way("replay", fast, x)


@contextlib.contextmanager
def during_captures(function):
    """In the middle of each capture, another thread runs the function. Yields the list of its results."""
    results = []

    def interrupt(kernel):
        if "Attention" in kernel.name and torch.cuda.is_current_stream_capturing():
            results.extend(at_once(function))

    with after_launches(interrupt):
        yield results


@gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_capture_beside_a_pinning_loader_and_another_model(family):
    model, inputs = encoder(family, "cuda"), batch_for(family, "cuda")
    other, x = mlp("cuda"), rows("cuda")
    fast_other, samples = warm(other, x), torch.randn(4 * 70, 64).half()

    def work():
        right = []
        for batch in DataLoader(samples, batch_size=70, pin_memory=True):
            x = batch.to("cuda", non_blocking=True)
            noise = torch.rand_like(x)
            close = torch.allclose(fast_other(x + noise), other(x + noise), atol=0.02)
            right.append(batch.is_pinned() and close and bool(noise.any()))
        return right

    with during_captures(work) as results:
        check_replayed(compiled(model), model, **inputs)
    assert results and all(right == [True] * 4 for right in results)


def survive_a_spoiled_capture(family):
    def synchronise():
        with contextlib.suppress(RuntimeError):  # CUDA refuses this, and gives up the capture too
            torch.cuda.synchronize()

    model, inputs = encoder(family, "cuda"), batch_for(family, "cuda")
    fast = compiled(model)
    with during_captures(synchronise) as spoiled:
        check(fast, model, **inputs)
        assert_way("direct", fast, **inputs)
    assert spoiled
    assert torch.rand(8, device="cuda").any()
    check(fast, model, **inputs)
    check_replayed(fast, model, **inputs)  # a later attempt succeeds


@gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_spoiled_capture_falls_back_to_direct_launch(family):
    run_alone(survive_a_spoiled_capture, family)


@gpu
@pytest.mark.parametrize("family", ["clip", "swin"])  # Gemma's last step waits for the device
def test_inside_a_callers_capture(family):
    inputs, others = (batch_for(family, "cuda") for _ in range(2))
    fast = warm(encoder(family, "cuda"), **inputs)
    with launched_kernels() as kernels, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = fast(**inputs)
    for name, tensor in inputs.items():
        tensor.copy_(others[name])
    graph.replay()
    assert kernels and same_bits(outputs, fast(**others))


@gpu
def test_model_collected_during_a_callers_capture():
    x = rows("cuda")
    doomed = [warm(mlp("cuda"), x)]
    assert_way("replay", doomed[0], x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doomed.clear()
        gc.collect()
        doubled = 2 * x
    graph.replay()
    assert torch.equal(doubled, 2 * x)


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", FAMILIES)
def test_model_on_a_device_that_is_not_current(family):
    served = [(encoder(family, device), batch_for(family, device)) for device in ("cuda:1", "cuda:0")]
    for current in (0, 1):
        with torch.cuda.device(current):
            for model, inputs in served:
                check_replayed(compiled(model), model, **inputs)
                assert torch.cuda.current_device() == current
