"""Conversion of a batch to right padding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .devices import CPU, to_device


class RightPadding:
    """Moves padding to the right, so that it affects neither position ids, the convolution nor block boundaries.

    Args:
        attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): 0 at padding, which may be anywhere.
        input_ids (`Tensor` of shape `[batch_size, length, ...]`): The batch. Only its shape is read.
        multiple (`int`, *optional*): Pad the new length to a multiple of this.
        trim (`bool`, defaults to `True`): Read the mask on the CPU, to drop the columns that hold only padding.
            Without it, no value is read, so that nothing synchronizes and `torch.compile` traces one graph.

    Attributes:
        length (`int`): The new length.
        padding_mask (`Tensor` of shape `[batch_size, length]`, *optional*): `False` at padding, if there is any.
    """

    def __init__(
        self, attention_mask: Tensor | None, input_ids: Tensor, multiple: int | None, *, trim: bool = True
    ) -> None:
        batch_size, length = input_ids.shape[:2]
        self.padding_mask: Tensor | None = None
        self._order: Tensor | None = None
        self._new_positions: Tensor | None = None
        if attention_mask is not None:
            is_token = (attention_mask.cpu() if trim else attention_mask) != 0
            if not (trim and is_token.all()):
                length = max(int(is_token.sum(1).max()), 1) if trim else length
                self._order = (~is_token).byte().argsort(dim=1, stable=True)[:, :length]
                self._new_positions = (is_token.cumsum(1) - 1).clamp(min=0)
                self.padding_mask = is_token.gather(1, self._order)
                self.padding_mask[:, 0] = True  # a sequence of only padding needs one key to attend to
        self._extra_length = -length % (multiple or 1)
        self.length = length + self._extra_length
        if self._extra_length:
            if self.padding_mask is None:
                device = CPU if trim else input_ids.device
                self.padding_mask = torch.ones(batch_size, length, dtype=torch.bool, device=device)
            self.padding_mask = F.pad(self.padding_mask, (0, self._extra_length))

    def apply(self, values: Tensor) -> Tensor:
        """Return `values` of shape `[batch_size, length, ...]` in the right-padded layout."""
        if self._order is not None:
            order = to_device(self._order, values.device)
            values = values.take_along_dim(order.view(*order.shape, *[1] * (values.ndim - 2)), 1)
        if not self._extra_length:
            return values
        return F.pad(values, (0, 0) * (values.ndim - 2) + (0, self._extra_length))

    def map_positions(self, sequence_indices: Tensor, positions: Tensor) -> Tensor:
        """Return the right-padded position of each token at `(sequence_indices, positions)`."""
        if self._new_positions is None:
            return positions
        return to_device(self._new_positions, positions.device)[sequence_indices, positions]
