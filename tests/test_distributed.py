"""Column- and row-parallel shards fuse between their collectives, on two gloo ranks over loopback."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import LAYERS, prepare, rewritten
from torch import nn
from torch.distributed import _functional_collectives as collectives

from encfuse import analysis
from encfuse.testing import assert_same_answer

RANKS, WIDTH, HIDDEN, HEAD_SIZE = 2, 288, 528, 72


def in_place(partial):
    dist.all_reduce(partial)
    return partial


def functional(partial):
    return collectives.all_reduce(partial, "sum", dist.group.WORLD)


class Shard(nn.Module):
    """One rank's heads and hidden channels. Each branch's bias is added once, after the ranks' sum."""

    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH // RANKS), nn.Linear(WIDTH // RANKS, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN // RANKS), nn.Linear(HIDDEN // RANKS, WIDTH)

    def row_parallel(self, linear, x):
        return self.reduce(F.linear(x, linear.weight)) + linear.bias

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.row_parallel(
            self.out, F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )
        return x + self.row_parallel(self.down, F.gelu(self.up(self.norms[1](x))))


@torch.no_grad()
def run_rank(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", store=dist.FileStore(rendezvous, RANKS), rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    x = torch.randn(3, 25, WIDTH).half()
    torch.manual_seed(1 + rank)  # so a sum that is dropped shows
    for reduce in (in_place, functional):
        model = prepare(nn.Sequential(*(Shard(reduce) for _ in range(LAYERS))))
        fast = rewritten(model, fullgraph=True)
        assert_same_answer(fast(x), model(x), model.float()(x.float()))
        assert fast.ops == {"layer_norm": 2 * LAYERS, "linear": 4 * LAYERS, "attention": LAYERS}
        (graph,) = fast.graphs
        assert sum("all_reduce" in str(node.target) for node in graph.nodes) == 2 * LAYERS
        assert analysis.replay_obstacle(graph)
    dist.destroy_process_group()


def test_shards_fuse_between_their_collectives(tmp_path):
    torch.multiprocessing.spawn(run_rank, (str(tmp_path / "rendezvous"),), RANKS)
