"""Loading, saving and pushing a model: completely or not at all, and in safetensors only."""

import copy
import os
import tempfile
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitInfo
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME

from ..hub import cards
from ..hub.push import WEIGHT_FILES, push_directory
from ..serialization import HUB_OPTIONS, load_matrix
from ..validation import validate_options
from .backbone_families import validate_supported_type
from .checkpoint_adapters.companion_files import load_generation_defaults, load_published_tokenizer
from .checkpoint_adapters.table import CHECKPOINT_ADAPTERS
from .configuration import DiffusionLMConfig
from .placement import record_unquantized_modules
from .special_tokens import validate_tokenizer
from .tokenizer_files import load_named_tokenizer, load_saved_tokenizer

_REPOSITORY_SPECIFIC_OPTIONS = ("revision", "subfolder")
# `AutoConfig` would consume these, but they are options of the weights.
_WEIGHT_OPTIONS = ("dtype", "torch_dtype", "quantization_config")
_LOADING_ERRORS = {"missing_keys": "Missing", "unexpected_keys": "Unexpected", "mismatched_keys": "Misshapen"}
_MAX_LISTED_KEYS = 8
_PUSH_OPTIONS = ("private", "token", "revision", "commit_message", "commit_description", "create_pr")


class _Origin(NamedTuple):
    """Where a model was loaded from."""

    name_or_path: str
    hub_options: dict[str, Any]


def _format_keys(keys: Iterable[object]) -> str:
    names = sorted(map(str, keys))
    remainder = f" and {len(names) - _MAX_LISTED_KEYS} more" if len(names) > _MAX_LISTED_KEYS else ""
    return ", ".join(names[:_MAX_LISTED_KEYS]) + remainder


def load_config(name_or_path: str | os.PathLike[str], **options: Any) -> Any:
    """Call `AutoConfig.from_pretrained` without remote code, and refuse unsupported model types by name.

    Args:
        name_or_path (`str` or `os.PathLike`): A repository id or a directory.
        **options: The options of `AutoConfig.from_pretrained`.

    Returns:
        A `DiffusionLMConfig` for a saved or published diffusion model, and otherwise the config of a stock model.
    """
    hub_options = {name: options[name] for name in HUB_OPTIONS if name in options}
    config_dict, _ = PreTrainedConfig.get_config_dict(name_or_path, **hub_options)
    model_type = config_dict.get("model_type")
    validate_supported_type(model_type)
    if config_dict and model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"{name_or_path} has model_type={model_type!r}, which is unsupported, and remote code is never run. Use a "
            f"checkpoint of type {', '.join(CHECKPOINT_ADAPTERS)}, or a masked or causal language model that "
            "transformers implements, or describe this layout with hd.register_checkpoint_adapter."
        )
    return AutoConfig.from_pretrained(name_or_path, **options | {"trust_remote_code": False})


def get_missing_fields(name_or_path: str | os.PathLike[str], **hub_options: Any) -> list[str]:
    """Return those of `mask_token_id` and `block_size` that a published checkpoint's config.json leaves open."""
    return getattr(load_config(name_or_path, **hub_options), "_missing_fields", [])


def _resolve_config(name_or_path: str | os.PathLike[str], options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with a `config` of its own, and without the config fields that they override."""
    options.pop("trust_remote_code", None)
    weight_options = {name: options.pop(name) for name in _WEIGHT_OPTIONS if name in options}
    config = options.pop("config", None)
    if not isinstance(config, PreTrainedConfig):
        config, options = load_config(config or name_or_path, return_unused_kwargs=True, **options)
    if not isinstance(config, DiffusionLMConfig):
        DiffusionLMConfig.from_dict(config.to_dict())  # raises an error that names the alternative
    # `pipeline` passes its overrides together with a config.
    config = copy.deepcopy(config)
    overrides = {entry.name: options.pop(entry.name) for entry in fields(config) if entry.name in options}
    config.update(overrides)
    if "block_size" in overrides:
        config._missing_fields = [name for name in config._missing_fields if name != "block_size"]
    return options | weight_options | {"config": config}


class LoadingMixin(PreTrainedModel):
    """Overrides the loading and saving methods of `PreTrainedModel`."""

    _tokenizer: PreTrainedTokenizerBase | None = None
    _origin: _Origin | None = None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The tokenizer that was assigned, the one saved with the model, or the one `config.tokenizer_name` names."""
        if self._get_own_tokenizer() is None and self.config.tokenizer_name is not None:
            hub_options = self._origin.hub_options if self._origin else {}
            hub_options = {name: hub_options[name] for name in hub_options if name not in _REPOSITORY_SPECIFIC_OPTIONS}
            self._tokenizer = load_named_tokenizer(self.config.tokenizer_name, **hub_options)
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        if tokenizer is not None and tokenizer is not self._tokenizer:
            validate_tokenizer(self.config, tokenizer)
        self._tokenizer = tokenizer

    def _get_own_tokenizer(self) -> PreTrainedTokenizerBase | None:
        if self._tokenizer is None and self._origin is not None:
            self._tokenizer = load_saved_tokenizer(self._origin.name_or_path, **self._origin.hub_options)
        return self._tokenizer

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **options: Any
    ) -> Any:
        """Load a saved or published model. Missing, unexpected or misshapen weights are errors.

        Args:
            pretrained_model_name_or_path (`str` or `os.PathLike`): A repository id or a directory.
            **options: The options of `PreTrainedModel.from_pretrained`, such as `dtype` (by default the stored one),
                `device_map` and `quantization_config`, and config fields to override. A published checkpoint may need
                `mask_token_id` and `block_size`, for which `None` selects full attention.

        Returns:
            The model, in evaluation mode.
        """
        name = pretrained_model_name_or_path
        output_loading_info = options.pop("output_loading_info", False)
        hub_options = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
        tokenizer = None
        if name is not None:
            options = _resolve_config(name, options) | hub_options
            config = options["config"]
            cls._validate_architecture(name, config)
            if config.process == "matrix":
                config.update(load_matrix(name, **hub_options))
            if config._checkpoint_type is not None:
                adapter = CHECKPOINT_ADAPTERS[config._checkpoint_type]
                tokenizer = load_published_tokenizer(adapter, config, name, **hub_options)
                defaults = load_generation_defaults(adapter, config, tokenizer, name, **hub_options)
                options.setdefault("generation_config", cls.generation_config_class(**defaults))
                options.setdefault("key_mapping", adapter.get_key_mapping(config))
                config.validate()
                config.update({"_checkpoint_type": None, "_missing_fields": []})
        options |= {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            model, loading_info = super().from_pretrained(name, *args, **options)
        except SafetensorError as error:
            raise OSError(f"The weights in {name} are truncated or corrupt: {error}") from None
        if model.config.block_size is None:  # an override of the saved value leaves this weight unused
            loading_info["unexpected_keys"] = set(loading_info["unexpected_keys"]) - {"trunk.block_start.weight"}
        errors = [
            f"{description} weights: {_format_keys(loading_info[key])}."
            for key, description in _LOADING_ERRORS.items()
            if loading_info[key]
        ]
        if errors:
            raise ValueError(f"The weights in {name} do not fit its config. {' '.join(errors)}")
        if name is not None:
            model._origin = _Origin(os.path.abspath(name) if os.path.isdir(name) else os.fspath(name), hub_options)
        model._tokenizer = tokenizer
        return (model, loading_info) if output_loading_info else model

    @classmethod
    def _validate_architecture(cls, name: str | os.PathLike[str], config: object) -> None:
        is_classifier = getattr(config, "architectures", None) == ["DiffusionClassifier"]
        architecture = "DiffusionClassifier" if is_classifier else "DiffusionLM"
        if architecture not in {base.__name__ for base in cls.__mro__}:
            raise ValueError(f"{name} holds a {architecture}, not a {cls.__name__}.")

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Save the model and `model.tokenizer`. If writing fails, `save_directory` keeps its previous contents.

        Args:
            save_directory (`str` or `os.PathLike`): The directory, which is created if necessary.
            **options: The options of `PreTrainedModel.save_pretrained`.
        """
        if options.pop("push_to_hub", False):
            raise ValueError("Call model.push_to_hub(repo_id), which uploads only the files that loading needs.")
        record_unquantized_modules(self)
        directory = Path(save_directory)
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".saving-") as staging_directory:
            super().save_pretrained(staging_directory, **options | {"save_original_format": False})
            tokenizer = self._get_own_tokenizer()
            if tokenizer is not None and options.get("is_main_process", True):
                tokenizer.save_pretrained(staging_directory)
            if Path(staging_directory, CONFIG_NAME).exists():  # only the main process writes files
                _commit_model_files(Path(staging_directory), directory)

    def push_to_hub(self, repo_id: str, tokenizer: PreTrainedTokenizerBase | None = None, **options: Any) -> CommitInfo:
        """Upload the model, its tokenizer and a model card in one commit.

        Args:
            repo_id (`str`): The repository, which is created if necessary.
            tokenizer (`PreTrainedTokenizerBase`, *optional*): Defaults to `model.tokenizer`.
            **options: `private`, `token`, `revision`, `commit_message`, `commit_description` and `create_pr`.

        Returns:
            `CommitInfo`: The commit.
        """
        validate_options("push_to_hub", options, _PUSH_OPTIONS)
        if tokenizer is not None:
            validate_tokenizer(self.config, tokenizer)
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory)
            if tokenizer is not None:
                tokenizer.save_pretrained(directory)
            return push_directory(directory, repo_id, card=self.model_card(repo_id, tokenizer), **options)

    def model_card(self, name: str, tokenizer: PreTrainedTokenizerBase | None = None) -> str | None:
        """Return the card in the model's directory if a user has edited it, and otherwise one from the config."""
        saved_card = cards.read_card(self._origin.name_or_path) if self._origin else None
        if saved_card is not None and not cards.is_generated(saved_card):
            return saved_card
        sources = (tokenizer, self._get_own_tokenizer(), self.config.tokenizer_name)
        has_tokenizer = any(source is not None for source in sources)
        return cards.render_card(name, self.config, self.num_parameters(), has_tokenizer=has_tokenizer)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing: transformers would otherwise copy this package's source into every saved directory."""


def _commit_model_files(staging_directory: Path, directory: Path) -> None:
    """Move a completely written model into place. Without config.json, which moves last, nothing loads a mixture."""
    (directory / CONFIG_NAME).unlink(missing_ok=True)
    for pattern in WEIGHT_FILES:
        for path in directory.glob(pattern):
            if not (staging_directory / path.name).exists():
                path.unlink()
    paths = [path for path in staging_directory.rglob("*") if path.is_file()]
    for path in sorted(paths, key=lambda path: path.name == CONFIG_NAME):
        destination = directory / path.relative_to(staging_directory)
        destination.parent.mkdir(exist_ok=True)
        path.replace(destination)
