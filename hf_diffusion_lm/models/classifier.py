"""`DiffusionClassifier`: predicts the class of noisy text, for classifier guidance."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.modeling_outputs import SequenceClassifierOutput

from ..devices import to_at_least_float32, to_cpu, to_device, use_cpu_default_device
from ..diffusion.rng import GeneratorLike, create_rng
from ..losses.corruption import corrupt, sample_conditioning_mask
from ..validation import validate_ids, validate_integer, validate_shape
from .base import DiffusionPreTrainedModel, build_index_grid
from .configuration import DiffusionLMConfig

# Maps CPU sequence indices and positions, both `[n]`, to `log p(label | z with each token at that position)`, with
# shape `[n, vocab_size]`, up to a constant for each position.
ClassifierLogProbFn = Callable[[Tensor, Tensor], Tensor]

_FIELDS_SHARED_WITH_MODEL = (
    "max_position_embeddings",
    "max_seq_length",
    "prefix_token_ids",
    "suffix_token_ids",
    "records",
    "length_buckets",
    "length_bucket_probs",
    "trained_on_prompts",
    "record_padding_token_id",
    "time_conditioning",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
)
_CPU_TOKENS_PER_FORWARD = 2**12
_ACCELERATOR_TOKENS_PER_FORWARD = 2**18
_DENOISER_NUM_TIMESTEPS = 1000  # denoiser logits have no continuous-time estimator


class DiffusionClassifier(DiffusionPreTrainedModel):
    """A classifier of noisy sequences. This is what `AutoModelForSequenceClassification` returns.

    Args:
        config (`DiffusionLMConfig`): Its `class_names` are the classes to predict.
    """

    def __init__(self, config: DiffusionLMConfig) -> None:
        validate_integer("A classifier's num_classes", config.num_classes, 2)
        if config.adaln_size is not None or config.block_size is not None:
            raise ValueError("A classifier's adaln_size and block_size must be None.")
        super().__init__(config, None)
        self.score = nn.Linear(config.hidden_size, config.num_classes or 0)
        self.post_init()

    @classmethod
    def for_model(
        cls, model: DiffusionPreTrainedModel, class_names: list[str], size: str = "tiny", **config_fields: Any
    ) -> Self:
        """Create an untrained classifier with the tokenizer, process and context of a language model.

        Args:
            model (`DiffusionLM`): The model to guide.
            class_names (`list[str]`): The classes to predict.
            size (`str`, defaults to `"tiny"`): A preset of `DiffusionLMConfig.from_size`.
            **config_fields: Other fields of `DiffusionLMConfig`.

        Returns:
            `DiffusionClassifier`: The classifier.
        """
        shared_fields = {name: getattr(model.config, name) for name in _FIELDS_SHARED_WITH_MODEL}
        config_fields = shared_fields | model.config.get_process_fields() | config_fields
        classifier = cls(DiffusionLMConfig.from_size(size, class_names=class_names, **config_fields))
        classifier._tokenizer = model.tokenizer
        return classifier

    @use_cpu_default_device()
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        timesteps: Tensor | float | None = None,
        labels: Tensor | None = None,
        editable_mask: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        generator: GeneratorLike = None,
        *,
        inputs_embeds: Tensor | None = None,
        noise_levels: Tensor | None = None,
    ) -> SequenceClassifierOutput:
        """Classify noisy sequences. With `labels` and no `timesteps`, noise clean ones first, as in training.

        Args:
            input_ids (`Tensor` of shape `[batch_size, length]`): The tokens.
            attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): 0 at padding.
            timesteps (`float` or `Tensor`, *optional*): One time, one per sequence, or one per token.
            labels (`Tensor` of shape `[batch_size]`, *optional*): The class of each sequence.
            editable_mask (`Tensor` of shape `[batch_size, length]`, *optional*): The tokens to noise. Defaults to all.
            num_items_in_batch (`int` or `Tensor`, *optional*): The loss's divisor. Defaults to the batch size.
            generator (`torch.Generator` or `list[torch.Generator]`, *optional*): The source of the noise.
            inputs_embeds (`Tensor`, *optional*): The embeddings of noisy `input_ids`, to differentiate by.
            noise_levels (`Tensor` of shape `[batch_size, 1 or length]`, *optional*): `1 - alpha_t`, for `timesteps`.

        Returns:
            `SequenceClassifierOutput`: Logits of shape `[batch_size, num_classes]`, and with `labels`, the loss.
        """
        input_ids = to_cpu(input_ids)
        self.validate_inputs(input_ids, attention_mask, None)
        validate_shape("editable_mask", editable_mask, input_ids)
        is_token = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.cpu() != 0
        if labels is not None and timesteps is None and noise_levels is None:
            noise_mask = is_token if editable_mask is None else is_token & (editable_mask.cpu() != 0)
            input_ids, noise_levels = self._corrupt(input_ids, noise_mask, generator)
        elif noise_levels is None:
            noise_levels = self._compute_noise_levels(timesteps, input_ids)

        batch_size, length = input_ids.shape
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        indices = build_index_grid(batch_size, torch.arange(length))
        states = self._compute_padded_hidden_states(inputs, noise_levels, None, is_token, indices)
        weights = to_device(is_token, states.device).to(states.dtype)[..., None]
        pooled_states = (states.unflatten(0, (batch_size, length)) * weights).sum(1) / weights.sum(1).clamp(min=1)
        logits = to_at_least_float32(self.score(pooled_states))
        if labels is None:
            return SequenceClassifierOutput(logits=logits)
        validate_ids("labels", labels, logits.shape[1])
        loss = F.cross_entropy(logits, to_device(labels, logits.device), reduction="sum")
        item_count = batch_size if num_items_in_batch is None else num_items_in_batch
        return SequenceClassifierOutput(loss=loss / item_count, logits=logits)

    def _corrupt(self, input_ids: Tensor, noise_mask: Tensor, generator: GeneratorLike) -> tuple[Tensor, Tensor]:
        config = self.config
        device = config.get_noise_device(self.device)
        rng = create_rng(generator, len(input_ids), device)
        default_num_timesteps = _DENOISER_NUM_TIMESTEPS if config.logits_kind == "denoiser" else None
        noise_mask = noise_mask.to(device)
        if self.training and config.time_conditioning:
            noise_mask = noise_mask & ~sample_conditioning_mask(noise_mask, config.given_probability, rng)
        batch = corrupt(
            config,
            input_ids.to(device),
            noise_mask,
            None,
            None,
            rng=rng,
            strata=rng.sample_per_sequence(),
            num_timesteps=config.num_train_timesteps or default_num_timesteps,
        )
        return batch.noisy_ids, batch.token_noise_levels

    def _compute_log_prob(
        self, z: Tensor, attention_mask: Tensor, levels: Tensor, labels: Tensor, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        logits = self(z, attention_mask, noise_levels=levels, inputs_embeds=inputs_embeds).logits
        return -F.cross_entropy(logits, labels.to(logits.device), reduction="none")

    def compute_exact_log_probs(
        self, z: Tensor, attention_mask: Tensor, levels: Tensor, labels: Tensor, output_mask: Tensor
    ) -> ClassifierLogProbFn:
        """Return a function that runs the classifier once for each requested position and each token."""
        vocab_size = self.config.vocab_size
        token_budget = _CPU_TOKENS_PER_FORWARD if self.device.type == "cpu" else _ACCELERATOR_TOKENS_PER_FORWARD
        batch_size = max(1, token_budget // z.shape[1])

        def compute_log_probs(sequence_indices: Tensor, positions: Tensor) -> Tensor:
            log_probs = []
            for candidates in torch.arange(len(positions) * vocab_size).split(batch_size):
                rows = sequence_indices[candidates // vocab_size]
                columns = positions[candidates // vocab_size]
                candidate_ids = z[rows].scatter_(1, columns[:, None], candidates[:, None] % vocab_size)
                log_probs.append(
                    self._compute_log_prob(candidate_ids, attention_mask[rows], levels[rows], labels[rows])
                )
            return torch.cat(log_probs).view(-1, vocab_size)

        return compute_log_probs

    def compute_first_order_log_probs(
        self, z: Tensor, attention_mask: Tensor, levels: Tensor, labels: Tensor, output_mask: Tensor
    ) -> ClassifierLogProbFn:
        """Return a function that evaluates the Taylor expansion in the one-hot tokens, from one backward pass."""
        table: Any = self.get_input_embeddings().weight
        is_needed = output_mask.any(1)
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [values[is_needed].clone() for values in (z, attention_mask, levels, labels)]
            embeddings = F.embedding(inputs[0].to(table.device), table).detach().requires_grad_()
            log_prob = self._compute_log_prob(*inputs, embeddings).sum()  # type: ignore[call-arg]
            (gradient,) = torch.autograd.grad(log_prob, embeddings)
        gradient_rows = is_needed.cumsum(0) - 1
        return lambda sequence_indices, positions: F.linear(gradient[gradient_rows[sequence_indices], positions], table)

    def validate_compatibility(self, model: DiffusionPreTrainedModel, labels: Tensor | None, length: int) -> None:
        """Raise a `ValueError` unless this classifier can guide `model` to `labels` in sequences of `length` tokens."""
        context_length = self.config.max_position_embeddings
        if length > context_length:
            raise ValueError(
                f"The classifier reads the whole text: {length} tokens, and its context is {context_length}."
            )
        if labels is None:
            raise ValueError("A classifier needs a label to guide towards.")
        validate_ids("class_labels", labels, self.config.num_classes)
        for name in ("vocab_size", "process", "mask_token_id"):
            actual = getattr(self.config, name)
            expected = getattr(model.config, name)
            if actual != expected:
                raise ValueError(
                    f"The classifier's {name} is {actual!r} and the model's is {expected!r}: train one for this model."
                )
        if self.tokenizer is None or model.tokenizer is None:
            return
        if self.tokenizer.get_vocab() != model.tokenizer.get_vocab():
            raise ValueError("The classifier's tokenizer is not the model's: train one for this model.")

    def model_card(self, name: str, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        """Return no card: the generated one describes a language model."""
