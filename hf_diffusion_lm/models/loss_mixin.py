"""The methods of `DiffusionLM` that compose corruption, the network and a loss."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from .. import distributed
from ..devices import get_float64_device, to_cpu, to_device, use_cpu_default_device
from ..diffusion.rng import GeneratorLike, create_rng
from ..losses.corruption import NoisedBatch, corrupt, get_later_blocks_mask
from ..losses.objectives import (
    LOSSES,
    DiffusionLoss,
    LossTargets,
    NelboLoss,
    compute_prior_loss,
    compute_token_losses,
    gather_targets,
    get_output_mask,
)
from ..validation import validate_ids, validate_integer, validate_shape
from .base import DiffusionPreTrainedModel
from .head import FusedLinearLoss, compute_chunked_losses
from .kernels import supports_flex_attention
from .matmul import aligned_linear, apply_linear, is_plain_linear, pad_to_multiple
from .network_inputs import (
    NetworkInputs,
    build_network_inputs,
    get_bucket_length,
    group_by_length,
    pad_indices_to_bucket,
)
from .router_loss import compute_router_loss
from .transformer import DiffusionTransformer

IGNORE_INDEX = -100
MAX_COMPILED_GRAPHS = 128  # one for each combination of buckets; dynamo's default is 8


def _compute_static_loss(
    model: "DiffusionLossMixin", inputs: NetworkInputs, targets: LossTargets, scales: Tensor, loss_fn: DiffusionLoss
) -> Tensor:
    """The network, the head and the loss, as one pure function of tensors with bucketed shapes."""
    hidden_states = model._compute_hidden_states(*inputs)
    chunk_loss = partial(_compute_chunk_loss, loss_fn, targets, None)
    return (compute_chunked_losses(model._apply_head, hidden_states, targets.process, chunk_loss) * scales).sum()


def _compute_chunk_loss(
    loss_fn: DiffusionLoss, targets: LossTargets, divisor: Tensor | None, logits: Tensor, chunk: slice
) -> Tensor:
    losses = compute_token_losses(loss_fn, logits, targets[chunk])
    return losses if divisor is None else losses / divisor


class DiffusionLossMixin(DiffusionPreTrainedModel):
    """Adds corruption, losses and log-probabilities to a model that has an `lm_head`."""

    lm_head: torch.nn.Module

    def _apply_head(self, hidden_states: Tensor) -> Tensor:
        is_static = self.compile_config is not None and self.compile_config.static_shapes
        if is_static and not hidden_states.is_cpu and is_plain_linear(self.lm_head):
            logits = aligned_linear(hidden_states, self.lm_head.weight, self.lm_head.bias)
        else:
            logits = apply_linear(self.lm_head, hidden_states).to(hidden_states.device)
        cap = self.config.final_logit_softcapping
        return logits if cap is None else (logits / cap).tanh() * cap

    def get_loss_fn(self) -> DiffusionLoss:
        """Return `config.training_loss` in training mode, and the NELBO in evaluation mode."""
        return LOSSES.resolve(self.config.training_loss)(self.config) if self.training else NelboLoss(self.config)

    def get_loss_targets(
        self, input_ids: Tensor, attention_mask: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Validate CPU `labels`, and return the clean ids and the loss mask on the device that samples the noise."""
        validate_shape("labels", labels, input_ids)
        loss_mask = labels != IGNORE_INDEX
        if attention_mask is not None:
            loss_mask &= attention_mask != 0
        target_ids = labels[loss_mask]
        validate_ids("labels", target_ids, self.config.vocab_size)
        if not torch.equal(target_ids.long(), input_ids[loss_mask].long()):
            raise ValueError(
                "labels must equal input_ids wherever they are not -100: the model noises clean ids itself, and does "
                "not shift labels. Use DiffusionCollator, not DataCollatorForLanguageModeling(mlm=True)."
            )
        is_excluded = torch.isin(target_ids, target_ids.new_tensor(self.config.get_excluded_token_ids()))
        if is_excluded.any():
            raise ValueError(
                f"labels contain the id {int(target_ids[is_excluded][0])}, a mask, padding or other token that this "
                "model never predicts. Label it -100, or hide it with attention_mask."
            )
        config = self.config
        if config.records and config.block_size is not None and config.length_buckets is None:
            # Generation stops after the block with a record's EOS token, so later blocks are not in its likelihood.
            is_text = loss_mask & (input_ids != config.eos_token_id)
            is_eos_padding = loss_mask & (is_text.flip(1).cumsum(1).flip(1) == 0)
            is_in_record = loss_mask & (is_eos_padding.cumsum(1) <= 1)
            loss_mask &= ~get_later_blocks_mask(is_in_record, attention_mask, config.block_size)
        device = config.get_noise_device(self.device)
        return input_ids.to(device, torch.long), loss_mask.to(device)

    @use_cpu_default_device()
    def corrupt(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        generator: GeneratorLike = None,
        *,
        class_labels: Tensor | None = None,
        loss_fn: DiffusionLoss | None = None,
    ) -> NoisedBatch:
        """Sample one noised copy of each sequence, with noise levels stratified over the batch.

        In training mode, this also applies the config's `given_probability`, `label_dropout` and
        `training_noise_range`.

        Args:
            input_ids (`Tensor` of shape `[batch_size, length]`): The clean tokens.
            attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): 0 at padding.
            labels (`Tensor` of shape `[batch_size, length]`, *optional*): `input_ids`, with -100 at conditioning
                tokens, which are neither noised nor scored. Defaults to `input_ids`.
            generator (`torch.Generator` or `list[torch.Generator]`, *optional*): One generator, or one per sequence.
            class_labels (`Tensor` of shape `[batch_size]`, *optional*): The class of each sequence.
            loss_fn (`DiffusionLoss`, *optional*): The loss that the batch is for. Defaults to `get_loss_fn()`.

        Returns:
            `NoisedBatch`: The noised batch, for `forward(noised_batch=...)`.
        """
        is_bound = (loss_fn or self.get_loss_fn()).is_bound
        inputs = (input_ids, attention_mask, labels, class_labels)
        return self._corrupt(*inputs, generator, is_bound=is_bound, augment=self.training)

    def _corrupt(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        labels: Tensor | None,
        class_labels: Tensor | None,
        generator: GeneratorLike,
        *,
        is_bound: bool,
        augment: bool,
    ) -> NoisedBatch:
        config = self.config
        input_ids = to_cpu(input_ids)
        attention_mask = to_cpu(attention_mask)
        class_labels = to_cpu(class_labels)
        self.validate_inputs(input_ids, attention_mask, class_labels)
        labels = input_ids if labels is None else to_cpu(labels)
        clean_ids, loss_mask = self.get_loss_targets(input_ids, attention_mask, labels)
        batch_size = len(clean_ids)
        rng = create_rng(generator, batch_size, clean_ids.device)
        strata = rng.sample_per_sequence()
        # Sequences with their own generators must stay independent, so they are not stratified.
        if generator is None or isinstance(generator, torch.Generator):
            strata = (strata[0] + torch.arange(batch_size, device=strata.device, dtype=strata.dtype) / batch_size) % 1
        return corrupt(
            config,
            clean_ids,
            loss_mask,
            attention_mask,
            class_labels,
            rng=rng,
            strata=strata,
            num_timesteps=config.num_train_timesteps,
            conditioning_probability=config.given_probability if augment and config.time_conditioning else None,
            label_dropout=config.label_dropout if augment else None,
            follow_schedule=not is_bound,
            noise_range=config.training_noise_range if augment and not is_bound else None,
        )

    def _plan_forward_passes(self, batch: NoisedBatch, indices: Tensor) -> tuple[list[NetworkInputs], Tensor]:
        """Return one forward pass for each group of similar lengths, and `indices` in the order of their outputs."""
        # Under FSDP, each layer call is a collective, so every rank must make the same number of them.
        is_sharded = distributed.get_world_size() > 1 and any(
            isinstance(module, FSDPModule) for module in self.modules()
        )
        is_compiled = self.compile_config is not None  # the varying shapes of groups would cause recompilation
        if batch.attention_mask is None or is_sharded or is_compiled:
            return [self._build_network_inputs(batch, indices)], indices
        inputs = []
        ordered_indices = []
        for group in group_by_length((batch.attention_mask != 0).sum(1), self.device):
            group = group.to(indices.device)
            group_indices = indices[torch.isin(indices[:, 0], group)]
            local_indices = torch.stack(
                [torch.searchsorted(group, group_indices[:, 0].clone()), group_indices[:, 1]], 1
            )
            inputs.append(self._build_network_inputs(batch.select(group), local_indices))
            ordered_indices.append(group_indices)
        return inputs, torch.cat(ordered_indices)

    def _build_network_inputs(
        self, batch: NoisedBatch, indices: Tensor, static_length: int | None = None
    ) -> NetworkInputs:
        device = self.device
        use_flex_attention = (
            self.compile_config is not None
            and (static_length is not None or not self.compile_config.static_shapes)
            and isinstance(self.trunk, DiffusionTransformer)
            and supports_flex_attention(device, self.trunk.head_size)
        )
        return build_network_inputs(
            self.config, batch, indices, device, static_length=static_length, use_flex_attention=use_flex_attention
        )

    @use_cpu_default_device()
    def _compute_mean_loss(
        self, batch: NoisedBatch, loss_fn: DiffusionLoss, num_items_in_batch: Tensor | int | None
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss and its total weight, each divided by `num_items_in_batch`."""
        indices = get_output_mask(self.config, batch).nonzero()
        item_count = torch.as_tensor(batch.num_labels if num_items_in_batch is None else num_items_in_batch)
        item_count = to_device(item_count.clamp(min=1).reshape(()), get_float64_device(self.device))
        if self.training and self.config.router_aux_loss_coef:
            loss = self._compute_loss_with_router_loss(batch, indices, loss_fn, item_count)
        elif self.compile_config is not None and self.compile_config.static_shapes and len(indices):
            loss = self._compute_compiled_loss(batch, indices, loss_fn, item_count)
        else:
            groups, indices = self._plan_forward_passes(batch, indices)
            targets = gather_targets(self.config, batch, indices, loss_fn, self.device)
            hidden_states = torch.cat([self._compute_hidden_states(*inputs) for inputs in groups])
            loss = self._compute_head_loss(hidden_states, targets, loss_fn, item_count)
        if loss_fn.is_bound:
            loss = loss + to_device(compute_prior_loss(self.config, batch).sum(), item_count.device) / item_count
            weight = batch.loss_mask.sum()
        else:
            weight = batch.uniform_weights[indices[:, 0], indices[:, 1] // batch.block_length].sum()
        return loss, to_device(weight, item_count.device) / item_count

    def _compute_loss_with_router_loss(
        self, batch: NoisedBatch, indices: Tensor, loss_fn: DiffusionLoss, item_count: Tensor
    ) -> Tensor:
        inputs = self._build_network_inputs(batch, indices)
        targets = gather_targets(self.config, batch, indices, loss_fn, self.device)
        router_logits: list[Tensor] = []
        hidden_states = self._compute_hidden_states(*inputs, router_logits=router_logits)
        router_loss = compute_router_loss(self.config, router_logits, inputs.attention_metadata.padding_mask)
        # Weighted by this batch's share of the labels, so that gradient accumulation averages it.
        router_loss = router_loss.to(item_count.device) * batch.num_labels / item_count
        return self._compute_head_loss(hidden_states, targets, loss_fn, item_count) + router_loss

    def _compute_head_loss(
        self, hidden_states: Tensor, targets: LossTargets, loss_fn: DiffusionLoss, item_count: Tensor
    ) -> Tensor:
        chunk_loss = partial(_compute_chunk_loss, loss_fn, targets, item_count)
        head = self.lm_head
        if torch.is_grad_enabled() and is_plain_linear(head) and self.config.final_logit_softcapping is None:
            padded_states = pad_to_multiple(hidden_states)
            return FusedLinearLoss.apply(
                padded_states, head.weight, head.bias, targets.process, chunk_loss, len(hidden_states)
            )
        return compute_chunked_losses(self._apply_head, hidden_states, targets.process, chunk_loss).sum()

    def _compute_compiled_loss(
        self, batch: NoisedBatch, indices: Tensor, loss_fn: DiffusionLoss, item_count: Tensor
    ) -> Tensor:
        assert self.compile_config is not None
        batch_size, length = batch.clean_ids.shape
        if batch.attention_mask is not None:
            length = int((batch.attention_mask != 0).sum(1).max())
        bucket_length = get_bucket_length(self.config, length)
        padded_indices = pad_indices_to_bucket(indices, batch_size * bucket_length)
        inputs = self._build_network_inputs(batch, padded_indices, bucket_length)
        targets = gather_targets(self.config, batch, padded_indices, loss_fn, self.device)
        is_scored = to_device((torch.arange(len(padded_indices)) < len(indices)).double(), item_count.device)
        compute_loss = self.compile_config.compile(_compute_static_loss)
        with torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_GRAPHS):
            return compute_loss(self, inputs, targets, is_scored / item_count, loss_fn)

    @use_cpu_default_device()
    def _compute_block_losses(
        self,
        batch: NoisedBatch,
        loss_fn: DiffusionLoss,
        network: Callable[[NetworkInputs], Tensor],
        head: Callable[[Tensor], Tensor],
    ) -> Tensor:
        groups, indices = self._plan_forward_passes(batch, get_output_mask(self.config, batch).nonzero())
        targets = gather_targets(self.config, batch, indices, loss_fn, self.device)
        hidden_states = torch.cat([network(inputs) for inputs in groups])
        chunk_loss = partial(_compute_chunk_loss, loss_fn, targets, None)
        losses = compute_chunked_losses(head, hidden_states, targets.process, chunk_loss).double()
        batch_size, num_blocks = batch.noise_levels.shape
        block_indices = to_device(indices[:, 0] * num_blocks + indices[:, 1] // batch.block_length, losses.device)
        return losses.new_zeros(batch_size * num_blocks).index_add(0, block_indices, losses).view(batch_size, -1)

    def _add_prior_loss(self, block_losses: Tensor, batch: NoisedBatch, loss_fn: DiffusionLoss) -> Tensor:
        """Sum `block_losses` over each sequence, with the prior term if the loss is a bound."""
        if loss_fn.is_bound:
            block_losses = block_losses + to_device(compute_prior_loss(self.config, batch), block_losses.device)
        return block_losses.sum(1)

    def _compute_sequence_losses(self, batch: NoisedBatch, loss_fn: DiffusionLoss) -> Tensor:
        """The per-sequence loss inside `forward`, which must not call `forward` again under DDP or FSDP."""
        losses = self._compute_block_losses(
            batch, loss_fn, lambda inputs: self._compute_hidden_states(*inputs), self._apply_head
        )
        return self._add_prior_loss(losses, batch, loss_fn)

    @use_cpu_default_device()
    def compute_noised_hidden_states(self, noised_batch: NoisedBatch) -> tuple[Tensor, Tensor]:
        """Run the network on a noised batch, through `forward`.

        Args:
            noised_batch (`NoisedBatch`): The result of `corrupt`.

        Returns:
            `tuple[Tensor, Tensor]`: The head's inputs `[n, hidden_size]` at the positions that have a loss, and their
            `[n, 2]` pairs of sequence index and position.
        """
        groups, indices = self._plan_forward_passes(noised_batch, get_output_mask(self.config, noised_batch).nonzero())
        outputs = [self(**inputs._asdict(), output_logits=False) for inputs in groups]
        return torch.cat([output.last_hidden_state for output in outputs]), indices

    def compute_block_losses(self, noised_batch: NoisedBatch, loss_fn: DiffusionLoss | None = None) -> Tensor:
        """Compute each block's loss. The network and every chunk of logits go through `forward`, so hooks apply.

        Args:
            noised_batch (`NoisedBatch`): The result of `corrupt`.
            loss_fn (`DiffusionLoss`, *optional*): Defaults to the NELBO. The prior term is not included.

        Returns:
            `Tensor` of shape `[batch_size, num_blocks]`: Differentiable float64 sums, in nats.
        """
        return self._compute_block_losses(
            noised_batch,
            loss_fn or NelboLoss(self.config),
            lambda inputs: self(**inputs._asdict(), output_logits=False).last_hidden_state,
            lambda hidden_states: self(head_inputs=hidden_states).logits,
        )

    @use_cpu_default_device()
    def compute_log_probs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        num_samples: int = 1,
        generator: GeneratorLike = None,
        *,
        class_labels: Tensor | None = None,
    ) -> Tensor:
        """Estimate each sequence's ELBO, a lower bound on `log p(scored tokens | conditioning tokens)`.

        The estimate and its gradient are unbiased. Equally seeded generators give two models the same noise.

        Args:
            input_ids (`Tensor` of shape `[batch_size, length]`): The clean tokens.
            attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): 0 at padding.
            labels (`Tensor` of shape `[batch_size, length]`, *optional*): `input_ids`, with -100 at conditioning
                tokens.
            num_samples (`int`, defaults to 1): The number of noised copies to average, at one forward pass each.
            generator (`torch.Generator` or `list[torch.Generator]`, *optional*): One generator, or one per sequence.
            class_labels (`Tensor` of shape `[batch_size]`, *optional*): The class of each sequence.

        Returns:
            `Tensor` of shape `[batch_size]`: Differentiable estimates, in nats.
        """
        validate_integer("num_samples", num_samples)
        loss_fn = NelboLoss(self.config)
        inputs = (input_ids, attention_mask, labels, class_labels)
        losses = []
        for _ in range(num_samples):
            batch = self._corrupt(*inputs, generator, is_bound=True, augment=False)
            losses.append(self._add_prior_loss(self.compute_block_losses(batch, loss_fn), batch, loss_fn))
        return self._to_loss_dtype(-torch.stack(losses).mean(0))

    def _to_loss_dtype(self, values: Tensor) -> Tensor:
        return values.to(torch.promote_types(self.dtype, torch.float32)).to(self.device)
