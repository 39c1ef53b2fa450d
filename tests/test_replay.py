import gc
import threading

import pytest
import torch
from models import build, check, compiled, prepare, text
from torch import nn

from encfuse import capture

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def mlp(width=64):
    return prepare(nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)), "cuda")


def rows(count=70, width=64):
    return torch.randn(count, width, device="cuda", dtype=torch.float16)


def warm(model, *args, **settings):
    fast = compiled(model, **settings)
    for _ in range(3):
        fast(*args)
    return fast


def test_replay_launches_nothing_from_python_and_gives_the_same_bits(launched):
    fast, inputs = compiled(build("CLIPTextModel", "cuda")), text(device="cuda")
    direct = fast(**inputs)
    fast(**inputs)
    launched.clear()
    replayed = fast(**inputs)
    assert not launched
    assert torch.equal(direct.last_hidden_state, replayed.last_hidden_state)


def test_replay_can_be_turned_off(launched):
    fast = warm(mlp(), rows(), options={"cuda_graphs": False})
    launched.clear()
    fast(rows())
    assert launched


def test_weights_are_live():
    model, x = mlp(), rows()
    fast = warm(model, x)
    model[0].weight.data += 0.1
    check(fast, model, x)
    model[2].weight.data = torch.randn_like(model[2].weight) / 16
    check(fast, model, x)
    other = mlp()
    check(compiled(other), other, x)
    check(fast, model, x)


def test_outputs_are_the_callers_and_keep_their_aliasing():
    model = mlp()

    def function(x):
        y = model(x)
        return y, y[:, 8:].T

    fast, x = warm(function, rows()), rows()
    whole, view = fast(x)
    kept = whole.clone()
    fast(rows())
    assert torch.equal(whole, kept) and view.stride() == function(x)[1].stride()
    whole.zero_()
    assert not view.any()


def test_strided_input():
    model, x = mlp(), rows(width=200)[:, 3:67]
    check(compiled(model), model, x)


def test_writes_to_inputs_and_random_numbers_still_happen():
    model = mlp()

    def counts(x, counter):
        counter.add_(1)
        return model(x)

    counter = torch.zeros(1, device="cuda")
    warm(counts, rows(), counter)(rows(), counter)
    assert counter.item() == 4
    noisy, x = warm(lambda x: model(x + torch.rand_like(x)), rows()), rows()
    assert not torch.equal(noisy(x), noisy(x))


def test_inside_a_callers_capture():
    x = rows()
    fast = warm(mlp(), x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    x.copy_(rows())
    graph.replay()
    assert torch.equal(y, fast(x))


def test_threads_on_their_own_streams():
    inputs = [rows(count) for count in (70, 70, 33, 200)]
    fast = compiled(mlp(), dynamic=True)
    expected = [fast(x) for x in inputs]
    torch.cuda.synchronize()
    wrong = {}

    def serve(index):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            wrong[index] = int(sum((fast(inputs[index]) != expected[index]).any() for _ in range(300)))

    threads = [threading.Thread(target=serve, args=(index,)) for index in range(len(inputs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == dict.fromkeys(range(len(inputs)), 0)


def test_graph_memory_levels_off_under_the_cap():
    gc.collect()
    fast = compiled(mlp(512), dynamic=True, options={"graph_memory_mb": 100})
    for count in range(100, 20_000, 400):
        for _ in range(3):
            fast(rows(count, 512))
    assert 0 < capture.bytes_held(CUDA) <= 100 * 2**20


def test_deleted_model_gives_its_memory_back():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    x = rows(4000, 1024)
    before = reserved()
    fast = warm(mlp(1024), x)
    assert reserved() > before + 30 * 2**20
    del fast
    assert reserved() <= before + 2 * 2**20
