"""A `torch.compile` backend that runs stock encoders on fused CUDA kernels."""

from encfuse import ops
from encfuse.accelerated import accelerate, restore
from encfuse.report import Report, explain

__all__ = ["Report", "accelerate", "explain", "ops", "restore"]
