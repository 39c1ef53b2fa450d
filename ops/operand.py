"""The ways in which the tensor cores multiply."""

import enum

import torch

from encfuse.ops.kernel import C_TYPES

PANEL_ROW_BYTES = 128
WARP_ROWS = 16


class Operand(enum.Enum):
    F16 = "f16"
    BF16 = "bf16"
    TF32 = "tf32"
    F32 = "f32"  # as three narrower products: see csrc/pieces.cuh
    E4M3 = "e4m3"

    def __init__(self, c_type: str) -> None:
        self.element_bytes = 1 if c_type == "e4m3" else 2 if c_type.endswith("16") else 4
        self.panel_columns = PANEL_ROW_BYTES // self.element_bytes

    def __str__(self) -> str:
        return self.value

    @classmethod
    def exact(cls, dtype: torch.dtype) -> "Operand":
        return cls(C_TYPES[dtype])

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Operand":
        """As PyTorch's switch for matrix products allows at this moment. Dynamo guards that switch."""
        is_rounded = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return cls.TF32 if is_rounded else cls.exact(dtype)
