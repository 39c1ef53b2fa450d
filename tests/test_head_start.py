"""A replay is launched before Dynamo's guards have run. That must never show in a result."""

import pytest
import torch
import torch.nn.functional as F
from models import build, check, compiled, gemma, prepare, text
from serving import assert_way, rows, run_alone, warm
from torch import nn

from encfuse import analysis, capture, head_start, index_checks, passes
from encfuse.testing import gemma_patches


def test_inputs_arrive_before_the_modules_guards_are_checked():
    seen = []

    class Receiver:
        def receive(self, x):
            seen.append(x)
            raise RuntimeError("ignored")

    def backend(module, example_inputs):
        indices = [index for index, x in enumerate(example_inputs) if not isinstance(x, nn.Parameter)]
        receivers.append(Receiver())
        head_start.install(module.graph, indices, receivers[-1].receive)
        return module

    receivers, model = [], nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.1))
    fast, (x, y, z) = torch.compile(model, backend=backend), torch.randn(3, 4, 8)
    fast(x)
    assert torch.equal(fast(y), model(y)) and seen[-1] is y and len(receivers) == 1
    del receivers[1:], seen[:]
    model[1].negative_slope = 0.2
    assert torch.equal(fast(z), model(z)) and seen[0] is z


def deferred(function, *args, **kwargs):
    """For each graph, whether it is harmless on any input once its lookups are clamped. And the verdicts."""
    harmless, verdicts = [], []

    def backend(module, _):
        passes.rewrite(module.graph)
        checks = index_checks.IndexChecks(module.graph)
        harmless.append(checks.are_complete() and not analysis.replay_obstacle(module.graph))
        if not checks.defer():
            module.recompile()
            return module
        module.recompile()
        return lambda *inputs: (outputs := module(*inputs), verdicts.append(bool(outputs[-1])))[0][:-1]

    torch.compile(function, backend=backend)(*args, **kwargs)
    return harmless, verdicts


@pytest.mark.parametrize("bad_id", [None, -1, 100])
def test_token_ids_are_checked_by_an_output(bad_id):
    inputs = text()
    if bad_id:
        inputs["input_ids"][2, 0] = bad_id
    assert deferred(build("CLIPTextModel", num_hidden_layers=1), **inputs) == ([True], [bad_id is None])


def test_patch_positions_are_checked_by_an_output():
    harmless, verdicts = deferred(gemma(num_hidden_layers=1), **gemma_patches([(6, 9)], 63))
    assert harmless[0] and verdicts == [True]


@pytest.mark.parametrize(
    "lookup",
    [
        lambda x, ids: x[ids],
        lambda x, ids: x.gather(1, ids),
        lambda x, ids: x.index_select(0, ids[0]),
        lambda x, ids: x[torch.arange(3), F.pad(ids, (0, 20)).argmax(-1)],
    ],
)
def test_other_lookups_get_no_head_start(lookup):
    assert deferred(lookup, torch.randn(8, 8), torch.ones(3, 2, dtype=torch.long)) == ([False], [])


class TwoVocabularies(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.ones(64))
        self.tables = nn.ModuleList([nn.Embedding(10, 64), nn.Embedding(100_000, 64)])
        self.linear, self.which = nn.Linear(64, 64), 0

    def forward(self, ids):
        return self.linear(self.first * self.tables[self.which](ids))


@pytest.mark.gpu
def test_wrong_guesses_are_harmless_and_grow_rare(monkeypatch):
    launches, run = [], capture.Pool.run
    monkeypatch.setattr(capture.Pool, "run", lambda *args: (launches.append(1), run(*args))[1])
    model, ids = prepare(TwoVocabularies(), "cuda"), torch.zeros(70, dtype=torch.long, device="cuda")
    fast = compiled(model)
    for turn in range(40):
        model.which = turn % 2
        check(fast, model, ids.random_(model.tables[model.which].num_embeddings))
    assert 116 < len(launches) <= 116 + 8


def unmap_each_weight(is_expandable):
    torch.cuda.memory._set_allocator_settings(f"expandable_segments:{is_expandable}")
    model = nn.Sequential(*(nn.Linear(6144, 6144, bias=False, device="cuda").half() for _ in range(4)))
    x = rows("cuda", 70, 6144)
    fast, emptied = warm(model, x), []
    expected = fast(x)
    for layer in model[1:]:
        emptied.append(layer.weight.untyped_storage())
        layer.weight.data = layer.weight.data.clone()
        emptied[-1].resize_(0)
        torch.cuda.empty_cache()
        assert all(torch.equal(fast(x), expected) for _ in range(30))  # past any back-off
        assert_way("replay", fast, x)


@pytest.mark.gpu
@pytest.mark.parametrize("is_expandable", [False, True])
def test_no_guess_reads_memory_that_has_been_unmapped(is_expandable):
    run_alone(unmap_each_weight, is_expandable)
