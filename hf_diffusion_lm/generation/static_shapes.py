"""The compiled step of `model.compile(static_shapes=True)`."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.utils import logging

from ..devices import get_float64_device
from ..models.cache import KVCache
from ..models.configuration import DiffusionLMConfig
from .arguments import GenerationArguments
from .cache_policy import round_up_to_bucket
from .denoisers import ModelDenoiser
from .sampler_context import PositionSelector
from .samplers import Sampler
from .state import GenerationState
from .step import DenoisingStep

if TYPE_CHECKING:
    from ..models.modeling import DiffusionLM

logger = logging.get_logger(__name__)

_MIN_WIDTH = 32
_MIN_CAPACITY = 64
# Every bucket and sampler setting is a graph of the same function, of which dynamo keeps only 8 by default.
_MAX_GRAPHS = 256
# The state's tensors that a step replaces.
_OUTPUT_FIELDS = ("sample", "noisy_mask", "remaining_steps", "rng_counter", "invalid_mask")
# Each model's most recent KV cache. A CUDA graph can only write to the addresses with which it was captured.
_IDLE_CACHES: WeakKeyDictionary[nn.Module, tuple[object, KVCache]] = WeakKeyDictionary()


def supports_static_shapes(model: "DiffusionLM", arguments: GenerationArguments, sampler: Sampler) -> bool:
    """Return whether the model asks for static shapes and this call can run in a compiled step."""
    if model.compile_config is None or not model.compile_config.static_shapes:
        return False
    obstacles = {
        "a classifier": arguments.classifier is not None,
        "regex, json_schema or automaton": arguments.automaton is not None,
        "a reward_fn": arguments.reward_fn is not None,
        "causal_context=True": model.config.has_causal_context,
        "a logits_processor": bool(arguments.logits_processors),
        f"the sampler {type(sampler).__name__}": not sampler.supports_static_shapes,
        f"the device {model.device}": get_float64_device(model.device) != model.device,
    }
    for name, is_present in obstacles.items():
        if is_present:
            logger.warning_once(f"static_shapes does not support {name}, so this generation runs uncompiled.")
    return not any(obstacles.values())


def get_static_width(config: DiffusionLMConfig, length: int) -> int:
    """Return the bucket for sequences of `length` tokens: whole blocks, and no more than the context needs."""
    size = config.block_size or 1
    block_count = round_up_to_bucket(math.ceil(max(length, _MIN_WIDTH) / size))
    return min(block_count, math.ceil(config.max_position_embeddings / size)) * size


def _apply_step(step: DenoisingStep, state: GenerationState) -> list[Tensor]:
    next_state = step(state)
    return [getattr(next_state, name) for name in _OUTPUT_FIELDS]


class StaticStepRunner:
    """Runs several compiled steps between two checks, with the whole state on the device.

    Args:
        model (`DiffusionLM`): A model compiled with `static_shapes=True`.
        denoiser (`ModelDenoiser`): The denoiser of the steps, whose policy has a `static_width`.
    """

    def __init__(self, model: "DiffusionLM", denoiser: ModelDenoiser) -> None:
        assert model.compile_config is not None
        self.model = model
        self.denoiser = denoiser
        self._compiled_step = model.compile_config.compile(_apply_step)
        self._capacity = 0
        self._time_per_step: float | None = None
        self._previous_state: GenerationState | None = None
        policy = denoiser.policy
        autocast = torch.is_autocast_enabled(model.device.type) and torch.get_autocast_dtype(model.device.type)
        self._cache_key = (type(policy), policy.num_slots, policy.static_width, model.device, model.dtype, autocast)
        self._is_cache_allocated = policy.cache is None
        # Removing the entry keeps concurrent calls from sharing a cache.
        key, cache = _IDLE_CACHES.pop(model, (None, None))
        if key == self._cache_key:
            policy.cache = cache
            self._is_cache_allocated = True

    def release_cache(self) -> None:
        """Keep the KV cache for the next call with the same shapes."""
        if self.denoiser.policy.cache is not None and self._is_cache_allocated:
            _IDLE_CACHES[self.model] = (self._cache_key, self.denoiser.policy.cache)

    def run(self, step: DenoisingStep, state: GenerationState, max_steps: int) -> tuple[GenerationState, int]:
        """Run up to `max_steps` steps from `state`, which is on the CPU. Return the new state and the step count."""
        self._update_capacity(step, state)
        step = replace(step, selector=PositionSelector(self._capacity))
        is_busy = state.get_pending_mask(step.sampler.revises).any(1)
        step_count = min(self._estimate_remaining_steps(state, is_busy), max_steps)
        state = state.to(self.model.device)
        with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
            for _ in range(step_count):
                state = replace(state, **dict(zip(_OUTPUT_FIELDS, self._run_step(step, state), strict=True)))
        self.denoiser.num_forward_passes += step_count
        return state, step_count

    def _run_step(self, step: DenoisingStep, state: GenerationState) -> list[Tensor]:
        if self._is_cache_allocated:
            torch.compiler.cudagraph_mark_step_begin()
            # The next replay of a CUDA graph overwrites its outputs.
            return [tensor.clone() for tensor in self._compiled_step(step, state)]
        # A cache allocates its tensors at the first write, which must not happen inside a graph.
        outputs = _apply_step(step, state)
        self._is_cache_allocated = True
        return outputs

    def _update_capacity(self, step: DenoisingStep, state: GenerationState) -> None:
        """Grow the capacity to a power of two that holds the next step's positions, with a margin for later steps."""
        position_count = state.sample.numel()
        if self._capacity < position_count:
            context, _ = replace(step, process=self.model.config.get_process()).build_context(state)
            count = int(step.sampler.select_positions(context).sum())
            required = max(count + math.ceil(6 * math.sqrt(count)), _MIN_CAPACITY, self._capacity)
            self._capacity = min(1 << (required - 1).bit_length(), position_count)

    def _estimate_remaining_steps(self, state: GenerationState, is_busy: Tensor) -> int:
        """Estimate the steps to the end of the block from the rate at which time has decreased so far."""
        previous = self._previous_state
        self._previous_state = state
        if previous is not None:
            step_counts = state.rng_counter - previous.rng_counter
            is_comparable = (state.rng_keys == previous.rng_keys) & (state.block_index == previous.block_index)
            if step_counts[is_comparable].sum() > 0:
                elapsed_time = (previous.timesteps - state.timesteps)[is_comparable].sum()
                self._time_per_step = float(elapsed_time / step_counts[is_comparable].sum())
        if not self._time_per_step:
            return 1
        return max(int(state.timesteps[is_busy].max() / self._time_per_step + 1e-6), 1)
