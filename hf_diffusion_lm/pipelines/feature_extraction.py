"""Support for diffusion models in transformers' "feature-extraction" pipeline."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import FeatureExtractionPipeline, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import BaseModelOutput
from transformers.pipelines import PIPELINE_REGISTRY
from transformers.utils import ModelOutput

from ..models.configuration import DiffusionLMConfig


class DiffusionFeatureExtractionPipeline(FeatureExtractionPipeline):
    """Returns a diffusion model's final hidden states `[batch, length, hidden_size]` for clean text, at t = 0.

    The base class returns a model's first output, which would be the logits. Other models are run by the base class.
    """

    # Optional, so that a diffusion model passed as an object can supply its own tokenizer.
    _load_tokenizer = None

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None, **options: Any
    ) -> None:
        if tokenizer is None and isinstance(model.config, DiffusionLMConfig):
            tokenizer = model.tokenizer
        if tokenizer is None:
            raise ValueError("No tokenizer could be loaded for this model: pass tokenizer=.")
        super().__init__(model, tokenizer, **options)

    def _forward(self, model_inputs: Mapping[str, Tensor]) -> ModelOutput:
        if not isinstance(self.model.config, DiffusionLMConfig):
            return super()._forward(model_inputs)
        output = self.model(
            model_inputs["input_ids"], model_inputs.get("attention_mask"), timesteps=0.0, output_logits=False
        )
        return BaseModelOutput(last_hidden_state=output.last_hidden_state)


def register_feature_extraction() -> None:
    """Make `pipeline("feature-extraction")` use `DiffusionFeatureExtractionPipeline`."""
    # `register_pipeline` would log a warning, and make `save_pretrained` write remote code for every model.
    PIPELINE_REGISTRY.supported_tasks["feature-extraction"]["impl"] = DiffusionFeatureExtractionPipeline
