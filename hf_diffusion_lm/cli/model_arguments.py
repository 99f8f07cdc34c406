"""The flags of `diffusion-lm train` that describe the model."""

from dataclasses import dataclass

from ..diffusion.configuration import PROCESSES
from ..training.arguments import define_flag
from ..validation import validate_choice
from .loading import QuantizationArguments

SIZE_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads")
# The flags of each built-in rate matrix.
MATRIX_OPTIONS = {
    "gaussian": ("bandwidth",),
    "neighbors": ("neighbors", "embeddings_from"),
    "mask_uniform": ("uniform_share",),
}
_NEW_MODEL_OPTIONS = (
    *("model_size", *SIZE_FIELDS, "intermediate_size", "hidden_act", "local_mixing", "absolute_positions"),
    *("adaln_size", "network", "attention_interval", "tie_word_embeddings", "embedding_scale"),
    *("embedding_dropout", "max_token_count"),
)
_PRETRAINED_OPTIONS = ("use_peft", "model_revision", "dtype", "device_map", "mask_token_id")

_NETWORK = "New model"
_FINE_TUNING = "Fine-tuning"
_PROCESS = "Noise process"
_LOSS = "Loss"


@dataclass
class ModelArguments(QuantizationArguments):
    """A new model, or a pretrained one to fine-tune. Fields of `DiffusionLMConfig` are passed on under their names."""

    model_size: str | None = define_flag(
        _NETWORK, None, "tiny, mini, small or base. Default: from the data and the budget."
    )
    hidden_size: int | None = define_flag(_NETWORK, None, "Overrides the hidden size of --model_size.")
    num_hidden_layers: int | None = define_flag(_NETWORK, None, "Overrides the layer count of --model_size.")
    num_attention_heads: int | None = define_flag(_NETWORK, None, "Overrides the head count of --model_size.")
    intermediate_size: int | None = define_flag(_NETWORK, None, "The MLP's hidden size. Default: 4 x hidden_size.")
    hidden_act: str | None = define_flag(_NETWORK, None, "relu2, gelu or gelu_tanh. Default: relu2.")
    local_mixing: int | None = define_flag(
        _NETWORK, None, "The kernel size of the convolution before each layer; 0 disables it. Default: 7."
    )
    attention_interval: int | None = define_flag(
        _NETWORK, None, "Every this many layers have attention. Default: 2 for absorbing noise up to width 256."
    )
    tie_word_embeddings: bool | None = define_flag(
        _NETWORK, None, "Use the token embeddings as the output head. Default: up to a width of 256."
    )
    embedding_scale: float | None = define_flag(
        _NETWORK, None, "The token embeddings learn this much faster. Default: 3 up to a width of 256, else 1."
    )
    max_token_count: int | None = define_flag(
        _NETWORK, None, "Embed each token's count up to this. Default: 7 for records with a small vocabulary, else 0."
    )
    absolute_positions: int | None = define_flag(
        _NETWORK, None, "The number of learned position embeddings. Default: the sequence length for records, else 0."
    )
    adaln_size: int | None = define_flag(_NETWORK, None, "Condition on time and class through adaLN of this size.")
    dropout: float | None = define_flag(
        _NETWORK, None, "The dropout probability. Default: from the risk of overfitting."
    )
    embedding_dropout: float | None = define_flag(_NETWORK, None, "That of the token embeddings. Default: --dropout.")
    network: str | None = define_flag(_NETWORK, None, "The name of a registered network. Default: the built-in one.")

    model_name_or_path: str | None = define_flag(
        _FINE_TUNING, None, "A diffusion, masked or causal language model to fine-tune."
    )
    model_revision: str | None = define_flag(_FINE_TUNING, None, "Its branch, tag or commit on the Hub.")
    mask_token_id: int | None = define_flag(_FINE_TUNING, None, "Its mask token id, if its config lacks one.")
    dtype: str | None = define_flag(
        _FINE_TUNING,
        None,
        "The weights' dtype: float32, bfloat16, float16, or auto for the stored one. Default: auto for LoRA with "
        "--bf16, else float32.",
    )
    device_map: str | None = define_flag(
        _FINE_TUNING, None, "auto distributes the layers over the GPUs of one process."
    )
    use_peft: bool = define_flag(_FINE_TUNING, False, "Fine-tune with LoRA.")
    lora_r: int | None = define_flag(_FINE_TUNING, None, "The LoRA rank. Default: 16.")
    load_in_4bit: bool = define_flag(_FINE_TUNING, False, "QLoRA: quantize the frozen weights to 4 bits (NF4).")
    load_in_8bit: bool = define_flag(_FINE_TUNING, False, "QLoRA: quantize the frozen weights to 8 bits.")

    process: str | None = define_flag(
        _PROCESS, None, "absorbing, uniform, marginal, matrix, or a registered name. Default: absorbing."
    )
    noise_schedule: str | None = define_flag(
        _PROCESS, None, "linear, cosine, polynomial, mutual_information, or a registered name. Default: linear."
    )
    schedule_power: float | None = define_flag(_PROCESS, None, "The polynomial schedule's exponent. Default: 2.")
    num_train_timesteps: int | None = define_flag(_PROCESS, None, "T, for discrete time. Default: continuous time.")
    time_conditioning: bool | None = define_flag(
        _PROCESS, None, "Pass the noise level to the network. Default: for all but absorbing noise."
    )
    block_size: int | None = define_flag(_PROCESS, None, "Block diffusion: the number of tokens in a block.")
    matrix: str | None = define_flag(_PROCESS, None, "gaussian, neighbors, mask_uniform, or a safetensors file.")
    bandwidth: float | None = define_flag(_PROCESS, None, "For gaussian: the bandwidth, in token ids. Default: 1.")
    neighbors: int | None = define_flag(_PROCESS, None, "For neighbors: the neighbor count. Default: 5.")
    embeddings_from: str | None = define_flag(_PROCESS, None, "For neighbors: a trained model with the same tokenizer.")
    uniform_share: float | None = define_flag(
        _PROCESS, None, "For mask_uniform: the probability that a transition is not to the mask. Default: 0.2."
    )
    max_sigma: float | None = define_flag(_PROCESS, None, "End a rate matrix's noise at exp(max_sigma G).")

    training_loss: str | None = define_flag(
        _LOSS, None, "cross_entropy, nelbo, score_entropy, or a registered name. Default: cross_entropy."
    )
    training_noise_range: list[float] | None = define_flag(
        _LOSS,
        None,
        "The two times between which cross_entropy trains most. Default: about 0.1 0.7 for absorbing noise.",
    )
    extension_options: str | None = define_flag(_LOSS, None, "Options for registered components, as a JSON object.")
    auxiliary_loss_weight: float | None = define_flag(
        _LOSS, None, "Train on the NELBO plus cross-entropy with this weight, as in D3PM."
    )
    given_probability: float | None = define_flag(
        _LOSS, None, "The fraction of sequences with some conditioning tokens at t = 0. Default: 0.2."
    )
    label_dropout: float | None = define_flag(_LOSS, None, "The probability of dropping the class label. Default: 0.1.")

    def __post_init__(self) -> None:
        if self.matrix is not None:
            self.process = self.process or "matrix"
        if self.process is not None:
            validate_choice("process", self.process, PROCESSES)
        if self.dtype is not None:
            validate_choice("dtype", self.dtype, ("auto", "float32", "bfloat16", "float16"))
        if (self.process == "matrix") != (self.matrix is not None):
            raise ValueError(
                f"--process matrix goes with --matrix: {', '.join(MATRIX_OPTIONS)}, or a safetensors file."
            )
        is_pretrained = self.model_name_or_path is not None
        for family, names in MATRIX_OPTIONS.items():
            self._validate_requirement(names, self.matrix == family, f"--matrix {family}")
        self._validate_requirement(_NEW_MODEL_OPTIONS, not is_pretrained, "a new model, not with --model_name_or_path")
        self._validate_requirement(_PRETRAINED_OPTIONS, is_pretrained, "--model_name_or_path")
        self._validate_requirement(("lora_r", "load_in_4bit", "load_in_8bit"), self.use_peft, "--use_peft")
        is_polynomial = self.noise_schedule == "polynomial"
        self._validate_requirement(("schedule_power",), is_polynomial, "--noise_schedule polynomial")
        uses_nelbo = self.training_loss in (None, "nelbo")
        self._validate_requirement(("auxiliary_loss_weight",), uses_nelbo, "--training_loss nelbo")

    def _validate_requirement(self, names: tuple[str, ...], is_met: bool, requirement: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and value is not False and not is_met:
                raise ValueError(f"--{name} goes with {requirement}.")
