"""`CheckpointAdapter`: the description of a published checkpoint's layout."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from ...validation import MAX_SEQUENCE_LENGTH
from ..backbone_families import get_backbone_context_length
from ..configuration import DiffusionLMConfig

ConfigDict = dict[str, Any]

# Keys that transformers' configs accept without declaring them as fields.
_UNDECLARED_KEYS = ("head_dim", "partial_rotary_factor", "rope_scaling", "rope_theta")
# The default window of training and evaluation. A context of 131,072 tokens would exhaust memory.
_MAX_DEFAULT_SEQUENCE_LENGTH = 4096
# Marks the directory of a repository in the Hub's cache: models--OWNER--NAME/snapshots/COMMIT.
_CACHE_DIRECTORY_PATTERN = re.compile(r"models--[^/]+?--([^/]+)/snapshots/[^/]+$")


@dataclass(frozen=True, kw_only=True)
class CheckpointAdapter:
    """Describes how the checkpoints of one `model_type` map to `DiffusionLM`.

    Args:
        translate_config (`Callable[[dict], dict]`): Maps config.json to fields of `DiffusionLMConfig`, or raises a
            `ValueError` for an unsupported variant. If it returns a `backbone`, which is a dict with the `model_type`
            of a causal language model in transformers, then the sizes and token ids are derived from that dict and
            its unknown keys are dropped. Attention is then bidirectional, unless there is a `block_size`, and logits
            are unshifted, unless `shift_logits` is `True`.
        key_mapping (`Mapping[str, str]`, *optional*): Regular expressions and replacements, applied in order to each
            weight's name. With a `backbone`, they produce the names of its `ForCausalLM` class, and a weight that is
            named `self_attn.fused_qkv` is split by rows into `q_proj`, `k_proj` and `v_proj`.
        requires_block_size (`bool`, defaults to `False`): Whether an unknown `block_size` is an error.
        known_repositories (`Mapping[str, Mapping[str, Any]]`, *optional*): Maps a regular expression for repository
            ids to the `mask_token_id` and `block_size` that their config.json lacks. A directory matches by its name.
        tokenizer_class (`str`, defaults to `"PreTrainedTokenizerFast"`): The class in transformers that replaces a
            tokenizer in remote code.
        mask_tokens (`tuple[str, ...]`, *optional*): The mask's text, for a tokenizer without a `mask_token`.
        eos_tokens (`tuple[str, ...]`, *optional*): Further tokens that end generation, such as the end of a chat turn.
        generation_defaults (`Mapping[str, Any]`, *optional*): Options of `generate`.
    """

    translate_config: Callable[[ConfigDict], ConfigDict]
    key_mapping: Mapping[str, str] = field(default_factory=dict)
    requires_block_size: bool = False
    known_repositories: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    tokenizer_class: str = "PreTrainedTokenizerFast"
    mask_tokens: tuple[str, ...] = ()
    eos_tokens: tuple[str, ...] = ()
    generation_defaults: Mapping[str, Any] = field(default_factory=dict)

    def get_config_fields(self, source: ConfigDict, name_or_path: str | os.PathLike[str]) -> ConfigDict:
        """Return the fields of `DiffusionLMConfig` for the config.json `source`, which was read at `name_or_path`."""
        try:
            config_fields = self.translate_config(dict(source))
        except KeyError as error:
            raise ValueError(f"The config of this {source['model_type']} checkpoint lacks {error}.") from None
        if "backbone" in config_fields:
            backbone_fields = config_fields.pop("backbone")
            config_fields = _derive_backbone_fields(backbone_fields) | config_fields
        for name, value in self._get_known_fields(name_or_path).items():
            is_applicable = name != "mask_token_id" or value < config_fields["vocab_size"]
            if name not in config_fields and is_applicable:
                config_fields[name] = value
        return config_fields

    def _get_known_fields(self, name_or_path: str | os.PathLike[str]) -> Mapping[str, Any]:
        name = os.fspath(name_or_path)
        is_directory = os.path.isdir(name)
        if is_directory:
            path = Path(os.path.abspath(name))
            cached = _CACHE_DIRECTORY_PATTERN.search(path.as_posix())
            name = cached[1] if cached else path.name
        for pattern, known_fields in self.known_repositories.items():
            if re.fullmatch(pattern.partition("/")[2] if is_directory else pattern, name, re.IGNORECASE):
                return known_fields
        return {}

    def get_key_mapping(self, config: DiffusionLMConfig) -> dict[str, str]:
        """Return the renamings from the checkpoint's weights to those of `DiffusionLM`."""
        return dict(self.key_mapping) | ({} if config.backbone is None else {r"^model\.": "trunk.body."})

    def find_mask_token_id(self, tokenizer: PreTrainedTokenizerBase) -> int | None:
        """Return the id of the tokenizer's mask token, or else of one of `mask_tokens`."""
        token_ids = [tokenizer.mask_token_id, *find_token_ids(tokenizer, self.mask_tokens)]
        return next((token_id for token_id in token_ids if token_id is not None), None)


def find_token_ids(tokenizer: PreTrainedTokenizerBase, tokens: tuple[str, ...]) -> list[int]:
    """Return the ids of those of `tokens` that are in the vocabulary."""
    vocabulary = tokenizer.get_vocab()
    return [vocabulary[token] for token in tokens if token in vocabulary]


def _build_backbone_config(source: ConfigDict) -> PreTrainedConfig:
    """Build a stock config from the keys that it knows. Others, such as `attn_implementation`, are for remote code."""
    model_type = source["model_type"]
    config_class = CONFIG_MAPPING[model_type]
    names = {entry.name for entry in fields(config_class)}
    names |= {*config_class.attribute_map, *config_class.attribute_map.values()}
    names -= {entry.name for entry in fields(PreTrainedConfig)}
    values = {name: value for name, value in source.items() if name in names or name in _UNDECLARED_KEYS}
    values = {name: value for name, value in values.items() if value is not None or name in names}
    # A padding id would freeze its embedding, which most of these models share with the EOS token.
    values |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return AutoConfig.for_model(model_type, **values | {"use_cache": False, "is_causal": False})


def _derive_backbone_fields(source: ConfigDict) -> ConfigDict:
    backbone = _build_backbone_config(source)
    context_length = min(get_backbone_context_length(backbone), MAX_SEQUENCE_LENGTH)
    config_fields = {
        "backbone": backbone,
        "vocab_size": backbone.vocab_size,
        "hidden_size": backbone.hidden_size,
        "num_hidden_layers": backbone.num_hidden_layers,
        "num_attention_heads": backbone.num_attention_heads,
        "max_position_embeddings": context_length,
        "max_seq_length": _MAX_DEFAULT_SEQUENCE_LENGTH if context_length > _MAX_DEFAULT_SEQUENCE_LENGTH else None,
        "local_mixing": 0,
        "tie_word_embeddings": backbone.tie_word_embeddings,
        "lm_head_bias": False,
        "final_logit_softcapping": source.get("final_logit_softcapping"),
        "router_aux_loss_coef": source.get("router_aux_loss_coef") or 0.0,
        "shift_logits": False,
        "use_block_start_projection": False,
        "apply_sliding_window": True,
        "excluded_token_ids": [],  # these models predict their padding token
        "dtype": source.get("dtype") or source.get("torch_dtype"),
    }
    for name in ("mask_token_id", "pad_token_id", "bos_token_id", "eos_token_id"):
        token_id = source.get(name)
        if token_id is not None:
            config_fields[name] = token_id[0] if isinstance(token_id, list) else token_id
    if source.get("quantization_config") is not None:
        config_fields["quantization_config"] = source["quantization_config"]
    return config_fields
