"""Building the model that `diffusion-lm train` trains, from its flags and its data."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedModel

from .. import distributed
from ..data.preparation import PreparedData
from ..diffusion import rate_matrices
from ..diffusion.configuration import MATRIX_FIELDS, PROCESS_FIELDS, ProcessConfig
from ..models.configuration import DiffusionLMConfig
from ..models.conversion import reconfigure
from ..models.modeling import DiffusionLM
from ..training.arguments import DiffusionTrainingArguments
from ..training.checkpoints import read_config_fields
from ..training.lora import add_lora
from ..training.model_factory import attach_data_defaults, choose_training_loss, create_model
from ..validation import validate_choice
from .loading import LoadingArguments
from .model_arguments import MATRIX_OPTIONS, SIZE_FIELDS, ModelArguments

_DEFAULT_LORA_RANK = 16
_PLANNED_FIELDS = (
    *("attention_interval", "embedding_scale", "embedding_dropout", "max_token_count"),
    *("tie_word_embeddings", "training_noise_range"),
)

ConfigFields = dict[str, Any]


def load_pretrained_model(
    model_args: ModelArguments, args: DiffusionTrainingArguments, *, is_legacy_run: bool = False
) -> DiffusionLM | None:
    """Load `--model_name_or_path`, if it is given. Version 0.1.0 always loaded float32, so its runs keep that."""
    if model_args.model_name_or_path is None:
        return None
    is_quantized = model_args.load_in_4bit or model_args.load_in_8bit
    if model_args.device_map is not None and args.world_size > 1:
        raise ValueError("--device_map needs a single process. Use FSDP2 to shard a model over several.")
    if is_quantized and args.fsdp_plugin is not None:
        raise ValueError("FSDP2 cannot shard a quantized model. Use DDP with --load_in_4bit or --load_in_8bit.")
    # Trained weights need float32, since bfloat16 rounds small updates away. Frozen ones do not.
    keeps_stored_dtype = model_args.use_peft and args.bf16 and not is_legacy_run
    loading_args = LoadingArguments(
        load_in_4bit=model_args.load_in_4bit,
        load_in_8bit=model_args.load_in_8bit,
        dtype=model_args.dtype or ("auto" if keeps_stored_dtype else "float32"),
        **_get_loading_options(model_args),
    )
    device_map = model_args.device_map or (args.device if is_quantized else None)
    with distributed.run_main_process_first(args.local_process_index == 0):  # one rank downloads
        model = loading_args.load_pretrained(model_args.model_name_or_path, device_map=device_map)
    if model.dtype == torch.float16 and not model_args.use_peft:
        raise ValueError("float16 weights cannot be trained directly. Use --dtype float32, with --fp16 for autocast.")
    return model


def _get_loading_options(model_args: ModelArguments) -> dict[str, Any]:
    options = {
        "revision": model_args.model_revision,
        "mask_token_id": model_args.mask_token_id,
        "block_size": model_args.block_size,
    }
    return {name: value for name, value in options.items() if value is not None}


def build_model(
    model_args: ModelArguments,
    args: DiffusionTrainingArguments,
    data: PreparedData,
    pretrained_model: DiffusionLM | None,
) -> PreTrainedModel:
    """Return a new model, or `pretrained_model` reconfigured for `data`, with a LoRA adapter if one is requested.

    Args:
        model_args (`ModelArguments`): The flags.
        args (`DiffusionTrainingArguments`): The budget. A resumed checkpoint's config replaces a new model's defaults.
        data (`PreparedData`): The training data, which determines the tokenizer and the sequence layout.
        pretrained_model (`DiffusionLM`, *optional*): The model to fine-tune. It is modified in place.
    """
    flag_settings = _get_config_flags(model_args)
    if pretrained_model is None:
        settings = read_resumed_fields(args.resume_from_checkpoint, has_size_flag=model_args.model_size is not None)
        settings |= data.settings | flag_settings
        settings |= _build_process_fields(model_args, data, settings)
        return create_model(data, args, model_args.model_size, **settings)
    model = pretrained_model
    settings = {"training_loss": choose_training_loss(flag_settings)}
    settings |= data.settings | flag_settings | _get_length_fields(model.config, data)
    settings |= _build_process_fields(model_args, data, model.config.get_process_fields() | settings)
    generation_options = _get_retained_generation_options(model, settings)
    reconfigure(model, **settings)
    attach_data_defaults(model, data, **generation_options)
    return apply_lora(model, model_args)


def get_layout_options(config: DiffusionLMConfig) -> dict[str, object]:
    """Return the options of `DataArguments` that pad records as the model of `config` does."""
    length_options = {"max_seq_length": config.sequence_length} if config.records else {}
    return length_options | {"length_buckets": config.length_buckets is not None}


def apply_lora(model: DiffusionLM, model_args: ModelArguments) -> PreTrainedModel:
    """Return `model` with a LoRA adapter if `--use_peft` is given, and otherwise unchanged."""
    if not model_args.use_peft:
        return model
    rank = _DEFAULT_LORA_RANK if model_args.lora_r is None else model_args.lora_r
    peft_model = add_lora(model, rank, loading_options=_get_loading_options(model_args))
    path = Path(model_args.model_name_or_path or "")
    base_name = str(path.resolve()) if path.exists() else model_args.model_name_or_path
    peft_model.active_peft_config.base_model_name_or_path = base_name
    return peft_model


def read_resumed_fields(checkpoint: str | None, *, has_size_flag: bool) -> ConfigFields:
    """Return the config fields of a resumed model, which an earlier version may have built with other defaults."""
    if checkpoint is None or not Path(checkpoint, "config.json").exists():
        return {}
    # A field that the checkpoint lacks had the config's default, and not the one that a new run would choose.
    saved_fields = {name: getattr(DiffusionLMConfig, name) for name in _PLANNED_FIELDS} | read_config_fields(checkpoint)
    return {name: value for name, value in saved_fields.items() if not (has_size_flag and name in SIZE_FIELDS)}


def _get_config_flags(model_args: ModelArguments) -> ConfigFields:
    names = {field.name for field in fields(DiffusionLMConfig)} - {"dtype"}
    settings = {name: value for name, value in asdict(model_args).items() if name in names and value is not None}
    if model_args.extension_options is not None:
        try:
            settings["extension_options"] = dict(json.loads(model_args.extension_options))
        except (ValueError, TypeError):
            raise ValueError(
                f"--extension_options must be a JSON object, got {model_args.extension_options!r}."
            ) from None
    return settings


def _get_retained_generation_options(model: DiffusionLM, settings: ConfigFields) -> dict[str, Any]:
    """Keep a published model's EOS ids and sampler. Other saved options describe the data or an untuned backbone."""
    previous = model.generation_config
    options = {}
    is_same_process = all(
        settings.get(name, getattr(model.config, name)) == getattr(model.config, name)
        for name in ("process", "block_size")
    )
    if previous.sampler is not None and is_same_process:
        options = previous.to_diff_dict()
        for name in ("max_new_tokens", "max_length", "suppress_tokens", "eos_token_id"):
            options.pop(name, None)
    if isinstance(previous.eos_token_id, list) and settings["eos_token_id"] in previous.eos_token_id:
        options["eos_token_id"] = previous.eos_token_id
    return options


def _get_length_fields(config: DiffusionLMConfig, data: PreparedData) -> ConfigFields:
    """Fine-tuning on shorter sequences keeps the context length."""
    sequence_length = data.settings["max_position_embeddings"]
    context_length = max(config.max_position_embeddings, sequence_length)
    return {"max_position_embeddings": context_length, "max_seq_length": sequence_length}


def _build_process_fields(model_args: ModelArguments, data: PreparedData, settings: ConfigFields) -> ConfigFields:
    """Return the prior, matrix and schedule that a flag names, or that are estimated from the data."""
    vocab_size = settings["vocab_size"]
    excluded_ids = settings["excluded_token_ids"]
    process_fields: ConfigFields = {}
    if model_args.process == "marginal":
        counts = data.count_tokens(vocab_size) + 1.0  # the counts come from a sample, which can miss tokens
        counts[excluded_ids] = 0
        process_fields["prior"] = (counts / counts.sum()).tolist()
    elif model_args.matrix is not None:
        rate_matrices.validate_matrix_vocab_size(vocab_size)
        process_fields = _build_matrix_fields(model_args, vocab_size, settings["mask_token_id"], excluded_ids)
    if model_args.noise_schedule == "mutual_information":
        if model_args.process is not None:
            settings = settings | dict.fromkeys(("prior", *MATRIX_FIELDS))
        settings = settings | process_fields
        config = ProcessConfig(**{name: settings[name] for name in PROCESS_FIELDS if name in settings})
        process_fields["schedule_levels"] = config.compute_information_levels(data.count_tokens(vocab_size))
    return process_fields


def _build_matrix_fields(
    model_args: ModelArguments, vocab_size: int, mask_token_id: int, excluded_ids: list[int]
) -> ConfigFields:
    family = str(model_args.matrix)
    if family.endswith(".safetensors"):
        return _load_matrix_file(family)
    validate_choice("matrix", family, [*MATRIX_OPTIONS, "FILE.safetensors"])
    option_name = MATRIX_OPTIONS[family][0]
    options: dict[str, Any] = {"excluded": excluded_ids}
    if getattr(model_args, option_name) is not None:
        options[option_name] = getattr(model_args, option_name)
    if family == "gaussian":
        return {"rate_matrix": rate_matrices.gaussian_rates(vocab_size, **options)}
    if family == "mask_uniform":
        return {"rate_matrix": rate_matrices.mask_uniform_rates(vocab_size, mask_token_id, **options)}
    source = model_args.embeddings_from or model_args.model_name_or_path
    if source is None:
        raise ValueError("--matrix neighbors needs --embeddings_from, a trained model with the same tokenizer.")
    embeddings = LoadingArguments().load_pretrained(source).get_input_embeddings().get_parameter("weight")
    if len(embeddings) != vocab_size:
        raise ValueError(f"{source} has {len(embeddings)} tokens, but this vocabulary has {vocab_size}.")
    return {"rate_matrix": rate_matrices.neighbor_rates(embeddings, **options)}


def _load_matrix_file(path: str) -> ConfigFields:
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise OSError(f"{path} is truncated or corrupt: {error}") from None
    for name in tensors:
        validate_choice(f"tensor in {path}", name, (*MATRIX_FIELDS, "prior"))
    return dict(tensors)
