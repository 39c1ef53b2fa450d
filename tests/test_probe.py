"""A probe must find each element where running the same moves on numbered elements puts it."""

import pytest
import torch
import torch.nn.functional as F

import encfuse.passes
from encfuse.passes.probe import Probe, ravel, sample, shape_of, unravel

MOVES = {
    "windows": lambda x: x.view(2, 2, 3, 2, 4, 5).permute(0, 1, 3, 2, 4, 5).contiguous().view(8, 12, 5),
    "strided": lambda x: x[:, 1::2, None, 3:, 1:4].transpose(0, -1),
    "picked": lambda x: x[1, :, 7].unsqueeze(0),
    "expanded": lambda x: x[:, :1, :, :1].expand(3, 2, 4, 8, 6),
    "split": lambda x: x.chunk(2, 2)[1].flatten(2),
    "padded": lambda x: F.pad(x, (0, 0, 1, 2, 0, 3)).roll((-2, 5), (1, 2)).transpose(1, 2),
    "padded-twice": lambda x: F.pad(F.pad(x, (2, -1)).transpose(1, 3), (0, 1, 0, 0)),
    "padded-by-nothing": lambda x: F.pad(x, (0, 0, 0, 0))[..., 2:],
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_elements_are_followed_to_their_source(move):
    numbered, origins = torch.arange(1.0, 481).view(2, 6, 8, 5), []

    def backend(module, _):
        (result,) = module.graph.output_node().args[0]
        origins.append(Probe.at(result, *sample(shape_of(result))).origin())
        return module

    expected = torch.compile(move, backend=backend, fullgraph=True)(numbered).flatten().long() - 1
    assert origins[0].node.op == "placeholder" and origins[0].is_at(expected)


def test_positions_stay_exact_in_a_huge_tensor():
    shape = (3001, 49, 65537, 4999)
    index = torch.cat([ravel(sample(shape), shape), torch.tensor([torch.Size(shape).numel() - 1])])
    assert all(map(torch.equal, unravel(index, shape), torch.unravel_index(index, shape)))


def test_rules_run_on_one_thread_and_leave_the_setting_as_it_was(monkeypatch):
    seen, before = set(), torch.get_num_threads()
    monkeypatch.setattr(encfuse.passes, "RULES", (lambda *_: seen.add(torch.get_num_threads()),))
    encfuse.explain(torch.nn.Linear(8, 8), torch.ones(2, 8))
    assert seen == {1} and torch.get_num_threads() == before
