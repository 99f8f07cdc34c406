"""The model loader of the pipeline and the commands."""

import os
from typing import Any

from ..models.configuration import DiffusionLMConfig
from ..models.loading import load_config
from ..models.modeling import DiffusionLM
from ..serialization import HUB_OPTIONS

# `transformers.pipeline` passes these for the Auto classes.
_AUTO_CLASS_OPTIONS = ("_from_pipeline", "_commit_hash", "code_revision")


class DiffusionModelLoader:
    """Stands in for an Auto class: loads a diffusion model, or converts a masked or causal language model to one."""

    @staticmethod
    def from_pretrained(name_or_path: str | os.PathLike[str], **options: Any) -> DiffusionLM:
        """Load or convert a model.

        Args:
            name_or_path (`str` or `os.PathLike`): A model directory, or a model id on the Hub.
            options: Keyword arguments of `DiffusionLM.from_pretrained` or `DiffusionLM.from_backbone`, such as `dtype`,
                `device_map`, `quantization_config`, `mask_token_id`, `block_size` and `revision`.

        Returns:
            `DiffusionLM`: The model, in the stored dtype unless `dtype` is given.
        """
        options = {name: value for name, value in options.items() if name not in _AUTO_CLASS_OPTIONS}
        hub_options = {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}
        if isinstance(load_config(name_or_path, **hub_options), DiffusionLMConfig):
            return DiffusionLM.from_pretrained(name_or_path, **options)
        return DiffusionLM.from_backbone(os.fspath(name_or_path), **options)
