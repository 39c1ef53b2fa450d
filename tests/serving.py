"""What the tests of a long-running process share: a small encoder of each family, and how a call ran."""

import contextlib
import gc
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from cuda.bindings import driver as cu
from models import build, check, compiled, gemma, images, prepare, swin, text
from torch import nn

from encfuse.ops import copies, driver
from encfuse.passes.nodes import tensors_in
from encfuse.testing import gemma_patches

FAMILIES = ("clip", "swin", "gemma")
GEMMA_GRID, GEMMA_BUDGET = (15, 18), 315


def for_each(families=FAMILIES):
    """Parametrise by family and device: all on the GPU, and to save time only the first on the CPU."""
    on_gpu = [pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in families]
    return pytest.mark.parametrize(("family", "device"), [(families[0], "cpu"), *on_gpu])


def encoder(family, device, **overrides):
    """One layer, or for Swin a plain block and a shifted one."""
    if family == "swin":
        return swin("SwinModel", device, depths=[2], num_heads=[2], **overrides)
    overrides = {"num_hidden_layers": 1} | overrides
    if family == "gemma":
        return gemma(device, use_clipped_linears=True, **overrides)
    return build("CLIPTextModel" if family == "clip" else "CLIPVisionModel", device, **overrides)


def batch_for(family, device, batch=4):
    if family == "clip":
        return text(batch, device=device)
    if family == "gemma":
        return {name: x.to(device) for name, x in gemma_patches([GEMMA_GRID] * batch, GEMMA_BUDGET).items()}
    if family == "swin":  # unlike the others, it does not cast its pixels
        return {"pixel_values": images(batch, device, (60, 72))["pixel_values"].half()}
    return images(batch, device)


def with_any_batch(inputs):
    for tensor in inputs.values():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return inputs


def last_linear(model):
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1]


def mlp(device, width=64):
    layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    return prepare(nn.Sequential(*layers), device)


def rows(device, count=70, width=64):
    return torch.randn(count, width, device=device, dtype=torch.float16)


def warm(model, *args, **kwargs):
    """The model compiled, and called until it is replayed."""
    fast = compiled(model)
    for _ in range(3):
        fast(*args, **kwargs)
    return fast


@contextlib.contextmanager
def first_arguments(module, name):
    """Yields a list that grows with each call of the module's function."""
    seen, function = [], getattr(module, name)

    def spy(first, *rest, **named):
        seen.append(first)
        return function(first, *rest, **named)

    with mock.patch.object(module, name, spy):
        yield seen


@contextlib.contextmanager
def after_launches(function):
    """Calls the function with each kernel that has been launched."""
    start = driver.Launch.start

    def spy(launch, stream):
        start(launch, stream)
        function(launch.kernel)

    with mock.patch.object(driver.Launch, "start", spy):
        yield


@contextlib.contextmanager
def launched_kernels():
    """Those of ops: a replay launches a copy too."""
    kernels = []
    with after_launches(lambda kernel: kernel == copies.KERNEL or kernels.append(kernel)):
        yield kernels


def way_of(fast, *args, **kwargs):
    """Make one call, and tell how our kernels were launched."""
    with launched_kernels() as kernels, first_arguments(cu, "cuGraphLaunch") as graphs:
        fast(*args, **kwargs)
    return "direct" if kernels else "replay" if graphs else "unfused"


def assert_way(way, fast, *args, **kwargs):
    """Holds trivially on a device without kernels."""
    if driver.has_kernels(tensors_in((args, kwargs))[0].device):
        actual = way_of(fast, *args, **kwargs)
        assert actual == way, f"the call was {actual!r}, not {way!r}"


def check_replayed(fast, model, *args, **kwargs):
    check(fast, model, *args, **kwargs)
    assert_way("replay", fast, *args, **kwargs)


def same_bits(first, second):
    return all(torch.equal(*pair) for pair in zip(tensors_in(first), tensors_in(second), strict=True))


def settle():
    """Give back all the device memory that nothing holds."""
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def run_alone(function, *args, environment=()):
    """Call a test module's function in a new process, whose CUDA context it may ruin."""
    script = f"""
import os, sys, torch
sys.path.insert(0, {str(Path(__file__).parent)!r})
from {function.__module__} import {function.__name__} as function
torch.manual_seed(0)
with torch.no_grad():
    function(*{args!r})
os._exit(0)  # a ruined context cannot be shut down
"""
    command, variables = [sys.executable, "-Xfaulthandler", "-c", script], os.environ | dict(environment)
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=variables)
    assert result.returncode == 0, result.stderr[-5000:]
