"""Memory is capped, given back, and never leaked."""

import gc
import itertools
import sys
import weakref

import psutil
import pytest
import torch
from models import check, compiled, text
from serving import (
    FAMILIES,
    assert_way,
    batch_for,
    check_replayed,
    encoder,
    for_each,
    run_alone,
    same_bits,
    settle,
    warm,
    way_of,
    with_any_batch,
)

gpu = pytest.mark.gpu
MB = 2**20


def graph_bytes():
    """As PyTorch's allocator counts them, whatever our own books say."""
    segments = torch.cuda.memory_snapshot()
    return sum(segment["total_size"] for segment in segments if tuple(segment["segment_pool_id"]) != (0, 0))


def repeated(family, batch):
    """Quicker than drawing a large batch."""
    drawn, rows = batch_for(family, "cuda"), torch.arange(batch, device="cuda") % 4
    return with_any_batch({name: x[rows] for name, x in drawn.items()})


def growing_inputs(family):
    """500 shapes, ever larger, so that no graph fits into the memory of those before it."""
    if family == "clip":
        return (text(*sizes, "cuda") for sizes in itertools.product(range(5, 500, 20), range(20, 78, 3)))
    return (repeated(family, batch) for batch in range(8, 508))


@gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_graph_memory_levels_off_under_the_cap(family):
    settle()
    before, cap = graph_bytes(), 100
    model = encoder(family, "cuda")
    fast = compiled(model, dynamic=family == "clip" or None, options={"graph_memory_mb": cap})
    ways, held = [], []
    for inputs in growing_inputs(family):
        fast(**inputs), fast(**inputs)
        ways.append(way_of(fast, **inputs))
        held.append(graph_bytes() - before)
    assert len(ways) == 500
    assert ways[0] == "replay" and ways[-1] == "direct"
    assert 0 < held[-100] == held[-1] <= cap * MB
    check(fast, model, **inputs)


@for_each()
def test_deleted_model_gives_its_memory_back(family, quick_device):
    def held():
        if quick_device == "cpu":
            return None
        settle()
        return torch.cuda.memory_allocated(), graph_bytes()

    inputs = batch_for(family, quick_device)
    before = held()
    model = encoder(family, quick_device)
    fast = warm(model, **inputs)
    assert_way("replay", fast, **inputs)
    weights = {name: weakref.ref(x.untyped_storage()) for name, x in model.state_dict().items()}
    del model, fast
    gc.collect()
    assert not [name for name, weight in weights.items() if weight() is not None]
    if after := held():
        assert after[0] <= before[0] + MB / 16  # Inductor keeps its constants
        assert after[1] <= before[1]


def allow_only(more_bytes):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more_bytes) / total)


def survive_running_out_of_memory(family):
    model = encoder(family, "cuda")
    fast = compiled(model)
    batch = {"clip": 1500, "swin": 700, "gemma": 120}[family]  # a hidden state of about 20 MB
    small, medium, huge = (repeated(family, size) for size in (8, batch, 25 * batch))
    check_replayed(fast, model, **small)

    allow_only(100 * MB)
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError):
            fast(**huge)
    check_replayed(fast, model, **small)

    # The direct launch finds its memory in the allocator's cache. The capture must ask for more.
    allow_only(2000 * MB)
    expected = fast(**medium)[0].cpu()
    allow_only(30 * MB)
    failures, held = torch.cuda.memory_stats()["num_ooms"], graph_bytes()
    assert same_bits(fast(**medium)[0].cpu(), expected)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert graph_bytes() <= held, "the failed capture has kept its memory"
    check_replayed(fast, model, **small)

    allow_only(2000 * MB)
    check_replayed(fast, model, **medium)


@gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_small_call_succeeds_after_running_out_of_memory(family):
    run_alone(survive_running_out_of_memory, family)


@gpu
@pytest.mark.parametrize(("way", "calls"), [("replay", 100_000), ("direct", 4000)])
@pytest.mark.parametrize("family", FAMILIES)
def test_calls_leak_nothing(family, way, calls):
    two_layers = {} if family == "swin" else {"num_hidden_layers": 2}
    model, inputs = encoder(family, "cuda", **two_layers), batch_for(family, "cuda")
    fast = compiled(model, options={"cuda_graphs": way == "replay"})

    def usage_after(count):
        for call in range(count):
            fast(**inputs)
            if call % 500 == 0:  # the driver's queue would otherwise count as growth
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        gc.collect()
        device = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return device, sys.getallocatedblocks(), psutil.Process().memory_info().rss

    before, after = usage_after(1000), usage_after(calls)
    assert after[0] == before[0]
    assert after[1] - before[1] < calls / 10, "Python objects pile up"
    assert after[2] - before[2] < 3 * MB, "the process grows"
    assert_way(way, fast, **inputs)
