"""Swin's windows, in plain PyTorch: for the reference, and for the pass that must recognise them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops.layout import ceil_div


@dataclass(frozen=True)
class Windows:
    height: int
    width: int
    size: int
    shift: tuple[int, int]

    @property
    def down(self) -> int:
        return ceil_div(self.height, self.size)

    @property
    def across(self) -> int:
        return ceil_div(self.width, self.size)

    @property
    def count(self) -> int:
        return self.down * self.across

    def _cut(self, image: Tensor) -> Tensor:
        """(batch, padded height, padded width, channels) -> (batch, windows, tokens, channels)."""
        blocks: Tensor = image.unflatten(2, (self.across, self.size)).unflatten(1, (self.down, self.size))
        return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2)

    def partition(self, tokens: Tensor, padding: Tensor | None = None) -> Tensor:
        """Tokens in image order -> (batch, windows, tokens, channels)."""
        image = tokens.reshape(tokens.shape[0], self.height, self.width, tokens.shape[-1])
        margins = (0, 0, 0, -self.width % self.size, 0, -self.height % self.size)
        padded = F.pad(image, margins)
        if padding is not None and any(margins):
            is_inside = F.pad(torch.ones_like(image[:1, :, :, :1], dtype=torch.bool), margins)
            padded = torch.where(is_inside, padded, padding)
        return self._cut(padded.roll((-self.shift[0], -self.shift[1]), (1, 2)))

    def merge(self, windows: Tensor) -> Tensor:
        """(batch, windows, tokens, channels) -> (batch, height, width, channels)."""
        blocks: Tensor = windows.unflatten(2, (self.size, self.size)).unflatten(1, (self.down, self.across))
        image = blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return image.roll(self.shift, (1, 2))[:, : self.height, : self.width]

    def sides(self, device: torch.device) -> Tensor:
        """(windows, tokens): which of the image's edges the roll has carried a token across."""
        below, beside = (
            torch.arange(count * self.size, device=device) >= count * self.size - shift
            for count, shift in zip((self.down, self.across), self.shift, strict=True)
        )
        return self._cut((below[:, None] + 2 * beside)[None, :, :, None])[0, :, :, 0]

    def seams(self, device: torch.device) -> Tensor:
        """(windows, tokens, tokens): the pairs that only the roll has made neighbours."""
        sides = self.sides(device)
        return sides[:, :, None] != sides[:, None, :]
