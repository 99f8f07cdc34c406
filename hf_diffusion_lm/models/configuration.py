"""`DiffusionLMConfig`: the network, the process and the training objective."""

import math
import os
from dataclasses import fields
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Self

from transformers import AutoConfig, PreTrainedConfig

from ..diffusion.configuration import MATRIX_FIELDS, ProcessConfig
from ..hub.shim import AUTO_MAP, write_shim
from ..losses.corruption import validate_noise_range
from ..losses.length_buckets import LengthBuckets
from ..losses.objectives import LOSSES
from ..serialization import FORMAT_VERSION, save_matrix, validate_format_version
from ..validation import MAX_SEQUENCE_LENGTH, validate_choice, validate_integer, validate_number, validate_options
from .backbone_families import get_backbone_context_length, is_masked_backbone, validate_supported_type

MODEL_SIZES = {
    "tiny": {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2},
    "mini": {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4},
    "small": {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8},
    "base": {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12},
}
# The maxima are far above any model that fits a machine, so that a typo fails before memory is allocated.
_REQUIRED_INTEGER_RANGES = {
    "hidden_size": (1, 2**16),
    "num_hidden_layers": (1, 2**10),
    "num_attention_heads": (1, 2**10),
    "max_position_embeddings": (1, MAX_SEQUENCE_LENGTH),
    "attention_interval": (1, 2**10),
    "max_token_count": (0, 2**10),
    "local_mixing": (0, 2**10),
    "absolute_positions": (0, MAX_SEQUENCE_LENGTH),
}
_OPTIONAL_INTEGER_RANGES = {"intermediate_size": (1, 2**18), "adaln_size": (1, 2**16), "num_classes": (1, 2**20)}
# Keywords that transformers passes to every config.
_TRANSFORMERS_OPTIONS = (
    "attn_implementation",
    "experts_implementation",
    "name_or_path",
    "num_labels",
    "output_attentions",
    "torch_dtype",
    "model_type",
    "auto_map",
    "_name_or_path",
    "_commit_hash",
)
# What a checkpoint adapter records for `from_pretrained`: the published model type, and the fields that neither its
# config.json nor the caller has given. They are not saved.
_ADAPTER_STATE = ("_checkpoint_type", "_missing_fields")
_MISSING_FIELD_HINTS = {
    "mask_token_id": "its config, its tokenizer and its repository name give none. Pass mask_token_id=",
    "block_size": "its config and repository name give none. Pass block_size=, or block_size=None for full attention",
}


class DiffusionLMConfig(ProcessConfig, PreTrainedConfig):
    """The config of `DiffusionLM` and `DiffusionClassifier`. It also has the fields of `ProcessConfig`.

    Unknown keywords are errors.

    Args:
        vocab_size (`int`, defaults to 50258): The number of tokens, including the mask token.
        hidden_size (`int`, defaults to 768): The width of the network.
        num_hidden_layers (`int`, defaults to 12): The number of transformer blocks.
        num_attention_heads (`int`, defaults to 12): The number of attention heads.
        intermediate_size (`int`, *optional*): The width of the MLP. Defaults to `4 * hidden_size`.
        max_position_embeddings (`int`, defaults to 1024): The context length.
        max_seq_length (`int`, *optional*): The sequence length of training, if it is shorter than the context.
        hidden_act (`str`, defaults to `"relu2"`): `"relu2"`, `"gelu"` or `"gelu_tanh"`.
        local_mixing (`int`, defaults to 7): The kernel size of a depthwise convolution before each block, or 0.
        attention_interval (`int`, defaults to 1): Every this many blocks have attention, counted from the last block.
            The others mix positions by the convolution alone.
        embedding_scale (`float`, defaults to 1.0): Multiplies the token embeddings, whose initial values are divided
            by it. They then learn that much faster than the other weights.
        embedding_dropout (`float`, defaults to 0.0): The dropout probability of the token embeddings.
        max_token_count (`int`, defaults to 0): Embeds how often each token occurs in the sequence, up to this count.
            It needs full attention, and suits a small vocabulary.
        absolute_positions (`int`, defaults to 0): The number of learned position embeddings.
        adaln_size (`int`, *optional*): The width of the adaLN conditioning. By default, time and class embeddings are
            added to the token embeddings.
        dropout (`float`, defaults to 0.0): The dropout probability of each residual branch.
        tie_word_embeddings (`bool`, defaults to `False`): Whether the output head shares the input embeddings.
        lm_head_bias (`bool`, defaults to `True`): Whether the output head has a bias.
        final_logit_softcapping (`float`, *optional*): Replaces the logits by `cap * tanh(logits / cap)`.
        network (`str`, defaults to `"transformer"`): The built-in transformer, or a name given to `register_network`.
        backbone (`PreTrainedConfig` or `dict`, *optional*): A transformers model that is used as the network.
        head_transform (`list[dict]`, *optional*): The layers between a masked backbone's body and the projection to the
            vocabulary. Conversion sets it.
        shift_logits (`bool`, *optional*): Whether a backbone predicts each token from the previous position.
            Defaults to `True` for causal backbones.
        use_block_start_projection (`bool`, defaults to `True`): With `shift_logits` and `block_size`, whether a learned
            projection lets each block's first token depend on the rest of its block.
        causal_context (`bool`, defaults to `False`): With `block_size`, whether the tokens before the current block
            attend causally, token by token, and not block by block. It requires a backbone.
        apply_sliding_window (`bool`, defaults to `False`): Whether a backbone's sliding window also applies with
            `block_size`. Conversion sets it.
        time_conditioning (`bool`, *optional*): Whether the network reads the noise level. Defaults to `False` under
            absorbing noise, and otherwise to `True`.
        num_classes (`int`, *optional*): The number of classes. Class `num_classes` means "no class".
        class_names (`list[str]`, *optional*): The name of each class.
        value_name (`str`, *optional*): The continuous property that the model is conditioned on, in place of classes.
        value_knots (`list[float]`, *optional*): Increasing values of that property. The `num_classes` classes are then
            levels of the value, evenly spaced between consecutive knots: see `convert_value_to_class_id`.
        block_size (`int`, *optional*): The block size of block diffusion. `None` means full attention.
        training_loss (`str`, defaults to `"nelbo"`): `"nelbo"`, `"cross_entropy"`, `"score_entropy"`, or a name given
            to `register_loss`.
        training_noise_range (`list[float]`, *optional*): The lowest and highest time that training favors. Others are
            sampled 0.3 times as often. It applies in continuous time, to a loss that is not a bound.
        auxiliary_loss_weight (`float`, defaults to 0.0): The weight of the cross-entropy that is added to the NELBO.
        router_aux_loss_coef (`float`, defaults to 0.0): The weight of a mixture-of-experts backbone's load-balancing
            loss in training. Conversion and the checkpoint adapters copy the backbone's.
        given_probability (`float`, defaults to 0.2): For a time-conditioned model, the fraction of training sequences
            that get clean conditioning tokens.
        label_dropout (`float`, defaults to 0.1): The fraction of training sequences whose class is dropped.
        extension_options (`dict`, *optional*): JSON values for registered networks, processes and losses to read.
        pad_token_id (`int`, *optional*): The padding token, which is never predicted.
        bos_token_id (`int`, *optional*): The BOS token.
        eos_token_id (`int`, *optional*): The EOS token.
        prefix_token_ids (`list[int]`, *optional*): Conditioning tokens at the start of every sequence, such as BOS.
        suffix_token_ids (`list[int]`, *optional*): Conditioning tokens at the end of every sequence.
        records (`bool`, defaults to `False`): Whether each sequence is one record, padded with scored EOS tokens.
        length_buckets (`list[int]`, *optional*): The increasing widths that records are padded to, in place of
            `sequence_length`. The bound then includes `-log p(width)`, and generation samples a width.
        length_bucket_probs (`list[float]`, *optional*): The probability of each of `length_buckets`.
        record_padding_token_id (`int`, *optional*): Pads records after their EOS token, and is noised but not scored,
            as in the published UDLM checkpoints.
        trained_on_prompts (`bool`, defaults to `False`): Whether training used prompts and completions.
        tokenizer_name (`str`, *optional*): The tokenizer to load if none was saved with the model.
        format_version (`int`, defaults to 1): The version of the saved format. A newer one is refused.
    """

    model_type = "diffusion_lm"
    has_no_defaults_at_init = True
    sub_configs: ClassVar = {"backbone": AutoConfig}

    format_version: int = FORMAT_VERSION
    vocab_size: int = 50258
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int | None = None
    max_position_embeddings: int = 1024
    max_seq_length: int | None = None
    hidden_act: str = "relu2"
    local_mixing: int = 7
    attention_interval: int = 1
    embedding_scale: float = 1.0
    embedding_dropout: float = 0.0
    max_token_count: int = 0
    absolute_positions: int = 0
    adaln_size: int | None = None
    dropout: float = 0.0
    tie_word_embeddings: bool = False
    lm_head_bias: bool = True
    final_logit_softcapping: float | None = None
    network: str = "transformer"
    backbone: PreTrainedConfig | None = None
    head_transform: list[dict[str, Any]] | None = None
    shift_logits: bool | None = None
    use_block_start_projection: bool = True
    causal_context: bool = False
    apply_sliding_window: bool = False
    time_conditioning: bool | None = None
    num_classes: int | None = None
    class_names: list[str] | None = None
    value_name: str | None = None
    value_knots: list[float] | None = None
    block_size: int | None = None

    training_loss: str = "nelbo"
    training_noise_range: list[float] | None = None
    auxiliary_loss_weight: float = 0.0
    router_aux_loss_coef: float = 0.0
    given_probability: float = 0.2
    label_dropout: float = 0.1
    extension_options: dict[str, Any] | None = None

    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    prefix_token_ids: list[int] | None = None
    suffix_token_ids: list[int] | None = None
    records: bool = False
    length_buckets: list[int] | None = None
    length_bucket_probs: list[float] | None = None
    record_padding_token_id: int | None = None
    trained_on_prompts: bool = False
    tokenizer_name: str | None = None

    if TYPE_CHECKING:  # transformers makes each config a dataclass at run time

        def __init__(self, **config_fields: Any) -> None: ...

    def __post_init__(self, **options: Any) -> None:
        validate_format_version(self.format_version)
        self._checkpoint_type: str | None = options.pop("_checkpoint_type", None)
        self._missing_fields: list[str] = options.pop("_missing_fields", [])
        validate_options("DiffusionLMConfig", options, self._get_option_names())
        if isinstance(self.backbone, dict):
            self.backbone = AutoConfig.for_model(**self.backbone)
        if self.shift_logits is None:
            self.shift_logits = self.backbone is not None and not is_masked_backbone(self.backbone)
        if self.process == "absorbing" and self.mask_token_id is None and "mask_token_id" not in self._missing_fields:
            self.mask_token_id = self.vocab_size - 1
        if self.time_conditioning is None:
            self.time_conditioning = self.process != "absorbing"
        if self.num_classes is None and self.class_names is not None:
            self.num_classes = len(self.class_names)
        # Resolved now, because the Trainer later overwrites pad_token_id, which must not change the process.
        if self.excluded_token_ids is None and self.pad_token_id is not None and self.pad_token_id != self.eos_token_id:
            self.excluded_token_ids = [self.pad_token_id]
        if not self._missing_fields:
            self.validate()
        # A saved model opens without its custom loss, which only training needs.
        if self.transformers_version is None:
            LOSSES.resolve(self.training_loss)
        PreTrainedConfig.__post_init__(self, **options)

    @classmethod
    def _get_option_names(cls) -> list[str]:
        return [*(entry.name for entry in fields(cls)), *_TRANSFORMERS_OPTIONS]

    @classmethod
    def from_size(cls, size: str, **config_fields: Any) -> Self:
        """Create a config from a preset.

        Args:
            size (`str`): `"tiny"` (128 x 4), `"mini"` (256 x 4), `"small"` (512 x 8) or `"base"` (768 x 12).
            **config_fields: Other fields, which override the preset.

        Returns:
            `DiffusionLMConfig`: The config.
        """
        validate_choice("model size", size, MODEL_SIZES)
        return cls(**MODEL_SIZES[size] | config_fields)

    @property
    def sequence_length(self) -> int:
        """The length of a training sequence, of an evaluation window, and of a generation by default."""
        return min(self.max_seq_length or math.inf, self.max_position_embeddings)  # type: ignore[return-value]

    @property
    def backbone_context(self) -> float:
        """The maximum length that the network can read. The built-in transformer has no limit."""
        return math.inf if self.backbone is None else get_backbone_context_length(self.backbone)

    @property
    def has_causal_context(self) -> bool:
        """Whether `causal_context` applies, which it does not under full attention."""
        return self.causal_context and self.block_size is not None

    @property
    def max_generation_length(self) -> int:
        """The maximum length of a sequence in `generate`. A block model's context slides along the text."""
        has_sliding_context = self.block_size is not None and 2 * self.block_size <= self.max_position_embeddings
        has_sliding_context &= not self.records and not self.causal_context
        return MAX_SEQUENCE_LENGTH if has_sliding_context else self.max_position_embeddings

    def get_length_buckets(self) -> LengthBuckets | None:
        """Return the distribution of record widths, or `None` if records are padded to `sequence_length`."""
        if self.length_buckets is None and self.length_bucket_probs is None:
            return None
        if not self.records:
            raise ValueError("length_buckets require records=True.")
        template_length = len(self.prefix_token_ids or ()) + len(self.suffix_token_ids or ())
        return LengthBuckets(
            widths=self.length_buckets or (),
            probs=self.length_bucket_probs or (),
            content_length=self.sequence_length - template_length,
            template_length=template_length,
            excludes_prompt=self.trained_on_prompts,
        )

    def validate(self) -> None:
        """Raise a `ValueError` if the fields describe no model."""
        hints = [
            f"The {name} of this {self._checkpoint_type} checkpoint is unknown: {_MISSING_FIELD_HINTS[name]}."
            for name in self._missing_fields
            if getattr(self, name) is None
        ]
        if hints:
            raise ValueError(" ".join(hints))
        self.validate_process()
        self._validate_network()
        self._validate_special_tokens()
        self.get_length_buckets()
        for name in ("dropout", "embedding_dropout", "given_probability", "label_dropout"):
            validate_number(name, getattr(self, name), 0, 1)
        if self.training_noise_range is not None:
            validate_noise_range(self.training_noise_range)
        validate_number("auxiliary_loss_weight", self.auxiliary_loss_weight)
        validate_number("router_aux_loss_coef", self.router_aux_loss_coef)
        if self.router_aux_loss_coef and not hasattr(self.backbone, "num_experts_per_tok"):
            raise ValueError(f"router_aux_loss_coef={self.router_aux_loss_coef} needs a mixture-of-experts backbone.")
        if self.class_names is not None and len(set(self.class_names)) != self.num_classes:
            raise ValueError(f"class_names must list {self.num_classes} different names, one for each class.")
        if (knots := self.value_knots) is not None:
            if len(knots) < 2 or not all(-math.inf < lower < upper < math.inf for lower, upper in pairwise(knots)):
                raise ValueError(f"value_knots must be at least 2 increasing finite numbers, got {knots!r:.80}.")
            validate_integer("With value_knots, num_classes", self.num_classes, len(knots))
            if self.class_names is not None:
                raise ValueError("Pass value_knots or class_names, not both.")

    def _validate_network(self) -> None:
        for name, (minimum, maximum) in _REQUIRED_INTEGER_RANGES.items():
            validate_integer(name, getattr(self, name), minimum, maximum)
        context_range = (1, self.max_position_embeddings)
        optional_ranges = _OPTIONAL_INTEGER_RANGES | {"block_size": context_range, "max_seq_length": context_range}
        for name, (minimum, maximum) in optional_ranges.items():
            if getattr(self, name) is not None:
                validate_integer(name, getattr(self, name), minimum, maximum)
        validate_choice("hidden_act", self.hidden_act, ("relu2", "gelu", "gelu_tanh"))
        if self.final_logit_softcapping is not None:
            validate_number("final_logit_softcapping", self.final_logit_softcapping, exclusive_minimum=True)
        validate_number("embedding_scale", self.embedding_scale, exclusive_minimum=True)
        if self.max_token_count and self.block_size is not None:
            raise ValueError("max_token_count counts over the whole sequence, so it must be 0 with a block_size.")
        if self.local_mixing and self.local_mixing % 2 == 0:
            raise ValueError(f"local_mixing is a centered window, so it must be odd or 0, got {self.local_mixing}.")
        is_built_in = self.backbone is None and self.network == "transformer"
        if is_built_in and self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError(
                f"hidden_size ({self.hidden_size}) must be an even multiple of num_attention_heads "
                f"({self.num_attention_heads}), because rotary embeddings rotate pairs of channels."
            )
        if self.backbone is not None and self.network != "transformer":
            raise ValueError(f"Pass backbone or network={self.network!r}, not both.")
        for name in ("shift_logits", "causal_context"):
            if self.backbone is None and getattr(self, name):
                raise ValueError(f"{name}=True requires a backbone.")

    def _validate_special_tokens(self) -> None:
        for name in ("pad_token_id", "bos_token_id", "eos_token_id", "record_padding_token_id"):
            if getattr(self, name) is not None:
                validate_integer(name, getattr(self, name), 0, self.vocab_size - 1)
        if self.pad_token_id is not None and self.pad_token_id == self.mask_token_id:
            raise ValueError(f"pad_token_id and mask_token_id must differ, but both are {self.pad_token_id}.")
        if self.records and self.eos_token_id is None:
            raise ValueError("records=True requires eos_token_id, the token that ends a record.")
        if self.record_padding_token_id is not None and self.record_padding_token_id == self.eos_token_id:
            raise ValueError(f"record_padding_token_id and eos_token_id must differ, but both are {self.eos_token_id}.")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        validate_format_version(config_dict.get("format_version", FORMAT_VERSION))
        if config_dict.get("model_type", cls.model_type) != cls.model_type:
            validate_supported_type(config_dict["model_type"])
            raise ValueError(
                f"This is a {config_dict['model_type']!r} model, not a diffusion model. "
                "DiffusionLM.from_backbone converts masked and causal language models."
            )
        # Other versions of transformers write other keys, which must not prevent a saved model from loading.
        known_names = {*cls._get_option_names(), *_ADAPTER_STATE}
        result = super().from_dict({key: value for key, value in config_dict.items() if key in known_names}, **options)
        config = result[0] if isinstance(result, tuple) else result
        for key in config_dict.keys() - known_names:
            setattr(config, key, config_dict[key])
        return result

    def to_dict(self) -> dict[str, Any]:
        values = {
            key: value for key, value in super().to_dict().items() if key not in (*MATRIX_FIELDS, *_ADAPTER_STATE)
        }
        if values["backbone"] is not None:
            values["backbone"].pop("_name_or_path", None)  # it may be a local path
        # `transformers serve` looks up a named architecture in its own package.
        return values if self.architectures == ["DiffusionClassifier"] else values | {"architectures": None}

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Save config.json, the process's matrix if any, and the shim for `trust_remote_code=True`."""
        self.validate()
        self.auto_map = dict(AUTO_MAP)
        super().save_pretrained(save_directory, **options)
        write_shim(save_directory)
        save_matrix(self, save_directory)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing: transformers would otherwise copy this package's source into every saved directory."""
