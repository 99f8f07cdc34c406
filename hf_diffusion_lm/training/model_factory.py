"""`create_model`: a new model with the defaults that `diffusion-lm train` gives it."""

from typing import TYPE_CHECKING, Any

import torch

from ..generation.configuration import DiffusionGenerationConfig
from ..models.configuration import MODEL_SIZES, DiffusionLMConfig
from ..models.modeling import DiffusionLM
from ..validation import validate_choice
from .arguments import DiffusionTrainingArguments
from .plan import MAX_SMALL_HIDDEN_SIZE, NetworkSize, TrainingPlan

if TYPE_CHECKING:
    from ..data.preparation import PreparedData

_SMALL_NETWORK_FIELDS = {"tie_word_embeddings": True, "embedding_scale": 3.0}
_MAX_TOKEN_COUNT = 7
_MAX_COUNTED_VOCAB_SIZE = 128
_TEXT_NOISE_RANGE = (0.1, 0.7)
_RECORD_NOISE_RANGE = (0.05, 0.7)  # the last few tokens decide whether a record is well formed


def choose_training_loss(config_fields: dict[str, Any]) -> str:
    """Return the default `training_loss`: the cross-entropy, unless one of `config_fields` refers to the NELBO."""
    uses_nelbo = any(config_fields.get(name) is not None for name in ("auxiliary_loss_weight", "num_train_timesteps"))
    return "nelbo" if uses_nelbo else "cross_entropy"


def _choose_config_fields(
    data: "PreparedData", args: DiffusionTrainingArguments, model_size: str | None, user_fields: dict[str, Any]
) -> dict[str, Any]:
    settings = data.settings
    plan = TrainingPlan.for_dataset(args, data.train, data.mean_sequence_length, settings["vocab_size"])
    if model_size is None and user_fields.keys().isdisjoint(NetworkSize._fields):
        fields: dict[str, Any] = plan.choose_size()._asdict()
    else:
        validate_choice("model size", model_size or "tiny", MODEL_SIZES)
        fields = dict(MODEL_SIZES[model_size or "tiny"])
    fields["training_loss"] = choose_training_loss(user_fields)
    fields["absolute_positions"] = settings["max_position_embeddings"] if settings["records"] else 0
    config = DiffusionLMConfig(**fields | settings | user_fields)

    size = NetworkSize(config.hidden_size, config.num_hidden_layers, config.num_attention_heads)
    fields["dropout"] = plan.choose_dropout(size.parameter_count, size.hidden_size)
    # A layer without attention relies on the convolution.
    if config.network == "transformer" and config.local_mixing and config.hidden_size <= MAX_SMALL_HIDDEN_SIZE:
        fields |= _SMALL_NETWORK_FIELDS
        fields["attention_interval"] = 2 if config.process == "absorbing" else 1  # 2 is worse under uniform noise
        fields["embedding_dropout"] = user_fields.get("dropout", fields["dropout"])
        if config.records and config.block_size is None and config.vocab_size <= _MAX_COUNTED_VOCAB_SIZE:
            fields["max_token_count"] = _MAX_TOKEN_COUNT
    # A short block or completion is mostly sampled from the high mask rates that the range would neglect.
    has_long_targets = config.block_size is None and not config.trained_on_prompts
    has_uniform_rates = config.training_loss == "cross_entropy" and config.noise_schedule == "linear"
    if config.process == "absorbing" and has_long_targets and has_uniform_rates:
        fields["training_noise_range"] = list(_RECORD_NOISE_RANGE if config.records else _TEXT_NOISE_RANGE)
    return fields


def create_model(
    data: "PreparedData", args: DiffusionTrainingArguments, model_size: str | None = None, **config_fields: Any
) -> DiffusionLM:
    """Create an untrained model that suits the data, the budget and the device, as `diffusion-lm train` does.

    Args:
        data (`PreparedData`): The result of `prepare_data`.
        args (`DiffusionTrainingArguments`): The arguments that the model will be trained with.
        model_size (`str`, *optional*): A preset of `DiffusionLMConfig.from_size`, in place of the planned size.
        **config_fields: Fields of `DiffusionLMConfig`, which override the defaults. If they give part of the size, the
            rest is that of `model_size`, or of `"tiny"`.

    Returns:
        `DiffusionLM`: The model, with its tokenizer. It initially predicts the data's token frequencies.
    """
    default_fields = _choose_config_fields(data, args, model_size, config_fields)
    model = DiffusionLM(DiffusionLMConfig(**default_fields | data.settings | config_fields))
    if model.config.lm_head_bias:
        log_counts = torch.from_numpy(data.count_tokens(model.config.vocab_size, 2**20)).log1p()
        model.get_parameter("lm_head.bias").detach().copy_(log_counts - log_counts.mean())
    attach_data_defaults(model, data)
    return model


def attach_data_defaults(model: DiffusionLM, data: "PreparedData", **generation_options: Any) -> None:
    """Give `model` the tokenizer of `data`, and a new generation config with `generation_options`."""
    model.tokenizer = data.tokenizer
    model.generation_config = DiffusionGenerationConfig.from_model_config(model.config).overridden(**generation_options)
    if not model.config.records and data.num_documents == 1:  # the training data has no EOS token
        model.generation_config.suppress_tokens = [model.config.eos_token_id]
