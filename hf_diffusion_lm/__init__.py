"""Discrete diffusion language models. Importing this package registers its Auto classes and its pipeline task."""

from importlib import import_module
from typing import Any

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

from .diffusion.configuration import ProcessConfig, register_noise_schedule, register_process
from .diffusion.interpolating import InterpolatingProcess
from .diffusion.process import Process
from .diffusion.rate_matrices import gaussian_rates, mask_uniform_rates, neighbor_rates
from .generation.automata.automaton import TokenAutomaton
from .generation.automata.smiles import build_smiles_automaton
from .generation.configuration import DiffusionGenerationConfig
from .generation.filters import LogitsFilter
from .generation.outputs import DiffusionGenerationOutput, GenerationStep
from .generation.requests import GenerationRequest
from .generation.samplers import Sampler, SamplerOutput, build_sampler, register_sampler
from .generation.scheduler import DiscreteDiffusionScheduler
from .losses.corruption import NoisedBatch
from .losses.distillation import SelfDistillationLoss
from .losses.objectives import DiffusionLoss, LossTargets, register_loss
from .models.cache import KVCache
from .models.checkpoint_adapters.adapter import CheckpointAdapter
from .models.checkpoint_adapters.table import register_built_in_adapters, register_checkpoint_adapter
from .models.classifier import DiffusionClassifier
from .models.configuration import DiffusionLMConfig
from .models.custom_network import register_network
from .models.modeling import DiffusionLM, DiffusionLMOutput
from .models.value_conditioning import convert_value_to_class_id
from .pipelines.feature_extraction import register_feature_extraction
from .pipelines.pipeline import DiscreteDiffusionPipeline, register_task
from .pipelines.serving import ServedDiffusionLM, register_served_tokenizer
from .pipelines.visualization.trajectory import Trajectory

__version__ = "0.2.0"

AutoConfig.register(DiffusionLMConfig.model_type, DiffusionLMConfig, exist_ok=True)
register_built_in_adapters()
for _auto in (AutoModel, AutoModelForMaskedLM):
    _auto.register(DiffusionLMConfig, DiffusionLM, exist_ok=True)
AutoModelForSequenceClassification.register(DiffusionLMConfig, DiffusionClassifier, exist_ok=True)
AutoModelForCausalLM.register(DiffusionLMConfig, ServedDiffusionLM, exist_ok=True)
register_task()
register_feature_extraction()
register_served_tokenizer()

# Imported on first use, so that loading a model and generating need neither the Trainer nor `datasets`.
_LAZY = {
    "Bound": "evaluation.nelbo",
    "evaluate_nelbo": "evaluation.nelbo",
    "evaluate_orders": "evaluation.orders",
    "evaluate_samples": "evaluation.quality",
    "list_substitutions": "evaluation.variants",
    "score_variants": "evaluation.variants",
    "metric_path": "evaluation",
    "DataArguments": "data.arguments",
    "prepare_data": "data.preparation",
    "train_tokenizer": "data.tokenizers",
    "DiffusionCollator": "data.collator",
    "create_model": "training.model_factory",
    "DiffusionTrainer": "training.trainer",
    "DiffusionTrainingArguments": "training.arguments",
    "ClassifierTrainer": "training.classifier",
    "DiffusionGRPOConfig": "posttraining.configuration",
    "DiffusionGRPOTrainer": "posttraining.grpo",
    "DiffusionDPOConfig": "posttraining.configuration",
    "DiffusionDPOTrainer": "posttraining.dpo",
    "DistillationConfig": "posttraining.distillation",
    "DistillationTrainer": "posttraining.distillation",
    "build_demo": "integrations.gradio_demo",
    "add_lora": "training.lora",
    "load_lora": "training.lora",
}
__all__ = [
    "CheckpointAdapter",
    "DiffusionClassifier",
    "DiffusionGenerationConfig",
    "DiffusionGenerationOutput",
    "DiffusionLM",
    "DiffusionLMConfig",
    "DiffusionLMOutput",
    "DiffusionLoss",
    "DiscreteDiffusionPipeline",
    "DiscreteDiffusionScheduler",
    "GenerationRequest",
    "GenerationStep",
    "InterpolatingProcess",
    "KVCache",
    "LogitsFilter",
    "LossTargets",
    "NoisedBatch",
    "Process",
    "ProcessConfig",
    "Sampler",
    "SamplerOutput",
    "SelfDistillationLoss",
    "ServedDiffusionLM",
    "TokenAutomaton",
    "Trajectory",
    "build_sampler",
    "build_smiles_automaton",
    "convert_value_to_class_id",
    "gaussian_rates",
    "mask_uniform_rates",
    "neighbor_rates",
    "register_checkpoint_adapter",
    "register_loss",
    "register_network",
    "register_noise_schedule",
    "register_process",
    "register_sampler",
]
__all__ += _LAZY


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY[name]}", __name__), name)
