"""Embeddings of the noise level and the class."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration import DiffusionLMConfig
from .value_conditioning import ValueEmbedding


def compute_sinusoidal_features(angles: Tensor) -> Tensor:
    """Concatenate the cosines and the sines of `angles`."""
    return torch.cat([angles.cos(), angles.sin()], -1)


class Conditioning(nn.Module):
    """Embeds noise levels and classes.

    The result is added to the token embeddings, or drives adaLN as in the MDLM and UDLM papers. The network reads the
    noise level and not the time, so a trained model samples under any schedule.

    Args:
        config (`DiffusionLMConfig`): The model's config.
        num_classes (`int`, *optional*): The number of classes to embed. Class `num_classes` means "no class".
    """

    def __init__(self, config: DiffusionLMConfig, num_classes: int | None) -> None:
        super().__init__()
        self.use_adaln = config.adaln_size is not None
        self.time_conditioning = config.time_conditioning
        self.num_classes = num_classes
        width = config.adaln_size or config.hidden_size
        self.time: nn.Sequential | None = None
        if self.use_adaln:
            self.time = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        elif self.time_conditioning:
            self.time = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, width))
        self.classes: nn.Embedding | None = None
        if num_classes and config.value_knots is not None:
            self.classes = ValueEmbedding(num_classes, len(config.value_knots) - 1, width)
        elif num_classes:
            self.classes = nn.Embedding(num_classes + 1, width)

    def _compute_features(self, levels: Tensor) -> Tensor:
        if self.use_adaln:
            sigma = -torch.log1p(-0.999 * levels)
            frequencies = torch.exp(torch.arange(128, device=levels.device) * -math.log(10000) / 128)
            return compute_sinusoidal_features(sigma * frequencies)
        # The logarithm distinguishes a nearly clean token from a conditioning token.
        harmonics = torch.arange(1, 9, device=levels.device)
        angles = torch.cat([levels * harmonics * 1.5, torch.log(levels + 1e-7) * harmonics * 0.15], -1)
        return compute_sinusoidal_features(angles)

    def forward(self, noise_levels: Tensor | None, class_labels: Tensor | None, embeddings: Tensor) -> Tensor | None:
        """Compute the conditioning vectors.

        Args:
            noise_levels (`Tensor` of shape `[batch_size, 1 or length]`, *optional*): Defaults to 0.
            class_labels (`Tensor` of shape `[batch_size]`, *optional*): Defaults to "no class".
            embeddings (`Tensor` of shape `[batch_size, length, hidden_size]`): Gives the batch size, dtype and device.

        Returns:
            `Tensor` of shape `[batch_size, 1 or length, width]`, or `None` if the model has no conditioning.
        """
        terms = []
        if self.time is not None:
            if noise_levels is None or not self.time_conditioning:
                noise_levels = embeddings.new_zeros(len(embeddings), 1)
            terms.append(self.time(self._compute_features(noise_levels.float()[..., None]).to(embeddings.dtype)))
        if self.classes is not None:
            if class_labels is None:
                class_labels = embeddings.new_full((len(embeddings),), self.num_classes or 0, dtype=torch.long)
            terms.append(self.classes(class_labels.long())[:, None])
        if self.use_adaln:
            terms = [F.silu(term) for term in terms]
        return sum(terms[1:], terms[0]) if terms else None

    @torch.no_grad()
    def zero_init_output(self) -> None:
        """Initialize the embeddings to output zeros, so that a pretrained network's logits are unchanged."""
        if self.time is not None:
            first_layer, _, last_layer = self.time
            first_layer.reset_parameters()  # type: ignore[operator]
            for parameter in last_layer.parameters():
                parameter.zero_()
        if self.classes is not None:
            self.classes.weight.zero_()
