"""FlowNet2's correlation layer, built from operators that every runtime has."""

import torch
from torch import Tensor
from torch.nn import functional as F


def correlate(first: Tensor, second: Tensor, radius: int) -> Tensor:
    """Correlate two (batch, channels, rows, columns) maps at displacements of up to `radius` × 2 cells.

    The result has (2 × radius + 1)² channels. One matrix product per row does more arithmetic than one pass
    per displacement, in far less time.
    """
    max_displacement = 2 * radius
    batch_size, channel_count, row_count, column_count = first.shape
    left = first.permute(0, 2, 3, 1) / channel_count
    right = F.pad(second, [max_displacement] * 4).permute(0, 2, 1, 3)
    bands = []
    for row_offset in range(0, 2 * max_displacement + 1, 2):
        products = (left @ right[:, row_offset : row_offset + row_count]).flatten(2)
        # Reshaping to rows that are one element longer turns the diagonals into columns.
        extended = torch.cat([products, products[..., :column_count]], 2)
        sheared = extended.reshape(batch_size, row_count, column_count, -1)
        bands.append(sheared[..., : 2 * max_displacement + 1 : 2])
    return torch.cat(bands, 3).permute(0, 3, 1, 2)
