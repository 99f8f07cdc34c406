"""The load-balancing loss of a mixture-of-experts backbone."""

from torch import Tensor

from .configuration import DiffusionLMConfig


def compute_router_loss(config: DiffusionLMConfig, router_logits: list[Tensor], padding_mask: Tensor | None) -> Tensor:
    """Return `router_aux_loss_coef * E * sum_e f_e * p_e` (Fedus et al., Switch Transformers).

    Over all layers and tokens, `f_e` is the mean number of times that a token selects expert `e` of `E`, and `p_e` is
    that expert's mean softmax probability.

    Args:
        config (`DiffusionLMConfig`): The model's config.
        router_logits (`list[Tensor]`): One tensor of shape `[batch_size * length, E]` for each layer.
        padding_mask (`Tensor` of shape `[batch_size, length]`, *optional*): `False` at padding.
    """
    # Imported here, so that other models do not load Mixtral's module.
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    assert config.backbone is not None
    expert_count = router_logits[0].shape[-1]
    top_k = config.backbone.num_experts_per_tok
    loss = load_balancing_loss_func(tuple(router_logits), expert_count, top_k, padding_mask)
    return config.router_aux_loss_coef * loss
