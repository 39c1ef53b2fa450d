"""Find the encoder towers in a model or a pipeline, by their structure.

A stack is a list of transformer blocks. A tower is an encoder's stack with what surrounds it.
"""

import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_LISTS = (nn.ModuleList, nn.Sequential)
_EMBEDDINGS = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ATTENTION = re.compile("attention|attn|qkv|q_proj|query", re.IGNORECASE)
_CACHES = re.compile("cache|past")
_NOISE_LEVELS = {"timestep", "timesteps", "timestep_ratio"}
_FEWEST_MATRICES = 4  # packed QKV, the output projection and the MLP's two
_MOST_COLOURS = 4
_DEEPEST = 4  # how far to look through objects that are not modules

type Chain = list[nn.Module]
"""A stack and its ancestors, innermost first."""


def modules_in(holder: Any, depth: int = _DEEPEST) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that an object holds, such as a pipeline's, each with the name it has there."""
    if isinstance(holder, nn.Module):
        yield "", holder
    elif depth and not isinstance(holder, type | types.ModuleType | types.FunctionType):
        for name, member in _members(holder):
            yield from ((inner or str(name), module) for inner, module in modules_in(member, depth - 1))


def _members(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, list | tuple):
        return list(enumerate(holder))
    return list((holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).items())


def _arguments(module: nn.Module) -> set[str]:
    """The class's, since offloading hooks replace an instance's `forward`."""
    forward = inspect.getattr_static(type(module), "forward")
    return set(inspect.signature(forward).parameters) if inspect.isfunction(forward) else set()


def _is_row_norm(module: nn.Module) -> bool:
    names = (kind.__name__.lower() for kind in type(module).__mro__)
    return any("layernorm" in name or "rmsnorm" in name for name in names)


def _embeds(module: nn.Module, outside: nn.Module) -> bool:
    """Whether the module turns tokens or pixels into rows, anywhere but in one child."""
    children = {name: child for name, child in module.named_children() if child is not outside}
    return any("embed" in name for name in children) or any(
        isinstance(part, _EMBEDDINGS) for child in children.values() for part in child.modules()
    )


def _is_block(module: nn.Module) -> bool:
    matrices = sum(parameter.dim() == 2 for parameter in module.parameters())
    attends = any(_ATTENTION.search(f"{name} {type(x).__name__}") for name, x in module.named_modules())
    return matrices >= _FEWEST_MATRICES and attends and any(map(_is_row_norm, module.modules()))


def _lists_blocks(module: nn.Module) -> bool:
    return isinstance(module, _LISTS) and any(map(_is_block, module.children()))


def _is_whole_model(module: nn.Module) -> bool:
    """A stage of a model has blocks too, but it takes neither tokens nor pixels."""
    embeds = any("embed" in name for name, _ in module.named_children())
    sees = any(isinstance(x, nn.Conv2d) and x.in_channels <= _MOST_COLOURS for x in module.modules())
    return (embeds or sees) and any(map(_lists_blocks, module.modules()))


def _is_stack(module: nn.Module) -> bool:
    parts = (part for child in module.children() for part in child.modules())
    return _lists_blocks(module) and not any(map(_is_whole_model, parts))


def _generates(stack: nn.Module) -> bool:
    """BERT's and T5's blocks serve both ways, and say which."""
    parts = list(stack.modules())
    if any("Decoder" in type(block).__name__ for block in stack.children()):
        return True
    flags = [vars(part)[name] for part in parts for name in ("is_causal", "is_decoder") if name in vars(part)]
    takes_cache = any(_CACHES.search(name) for part in parts for name in _arguments(part))
    return takes_cache and (any(flags) or not flags)


def _chains(name: str, module: nn.Module) -> list[Chain | None]:
    """One for each stack beneath the module, up to the last ancestor that has no other. None is a decoder."""
    if "decoder" in name.lower() or _arguments(module) & _NOISE_LEVELS:
        return [None]
    if _is_stack(module):
        return [None if _generates(module) else [module]]
    chains = [chain for child in module.named_children() for chain in _chains(*child)]
    if len(chains) == 1 and chains[0]:
        chains[0].append(module)
    return chains


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _cut(chain: Chain) -> Chain:
    """Stop below the user's wrappers, whose code may do anything. transformers' heads are safe to take."""
    stock = [at for at, module in enumerate(chain) if type(module).__module__.startswith("transformers.")]
    embedding = [at for at in range(1, len(chain)) if _embeds(chain[at], outside=chain[at - 1])]
    innermost = [at for at, module in enumerate(chain) if _is_callable(module)]
    top = max([*stock, *embedding[:1], *innermost[:1]], default=0)
    return [module for module in reversed(chain[: top + 1]) if _is_callable(module)]


def find(holder: Any) -> list[list[nn.Module]]:
    """Each tower, followed by its parts that contain the blocks. Some callers enter at one of those."""
    chains = (chain for named in modules_in(holder) for chain in _chains(*named) if chain)
    return list({id(tower[0]): tower for tower in map(_cut, chains) if tower}.values())


def window_of(tower: nn.Module) -> int:
    """The longest side of its attention windows if they are like Swin's, with a bias, and otherwise 0."""
    if not any(
        "relative_position" in name for name, _ in (*tower.named_parameters(), *tower.named_buffers())
    ):
        return 0
    sizes = tree_leaves([vars(module).get("window_size") for module in tower.modules()])
    return max((int(size) for size in sizes if isinstance(size, int | Tensor)), default=0)


def is_backbone(tower: nn.Module) -> bool:
    """One of transformers', which hand their stages' maps to a detector or a segmenter."""
    return hasattr(tower, "stage_names")
