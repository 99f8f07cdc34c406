"""Samplers: the rules that map z_t to z_s. Each reads the logits of only the positions that it needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from ..devices import to_float64
from ..diffusion.interpolating import AbsorbingProcess, InterpolatingProcess
from ..diffusion.process import EPSILON, Process
from ..registry import Registry
from ..validation import validate_choice, validate_number
from .sampler_context import Step

MAX_DEFAULT_STEPS = 1024
CONFIDENCE_METRICS = ("probability", "margin", "entropy")
UNMASK_ROUNDINGS = ("up", "down")
_DREAM_FINAL_TIME = 0.001


@dataclass(frozen=True)
class SamplerOutput:
    """The result of one step. A sampler that needs only `sample` may return that tensor instead.

    Args:
        sample (`Tensor` of shape `[batch_size, width]`): The tokens z_s.
        noise_level (`Tensor` of shape `[batch_size]`, *optional*): The level reached, if below `step.previous`.
        noisy_mask (`Tensor` of shape `[batch_size, width]`, *optional*): `step.noisy` after the step. It spares reading
            `sample` from an accelerator.
    """

    sample: Tensor
    noise_level: Tensor | None = None
    noisy_mask: Tensor | None = None


class Sampler(ABC):
    """The base class of samplers. Subclasses implement `__call__`, and must not modify their `Step`.

    Attributes:
        absorbing_only (`bool`): Whether the sampler requires absorbing noise.
        revises (`bool`): Whether it may change a token that the process shows to be clean.
        selects_positions_from_rng (`bool`): Whether `step.noise` and the masks alone determine the positions that it
            reads. They then stay on the CPU, and a step needs no synchronization.
        supports_static_shapes (`bool`): Whether `__call__` compiles, reads exactly `select_positions(step)`, and
            discards the results of any further positions that `step.read` yields.
    """

    absorbing_only: ClassVar[bool] = False
    revises: ClassVar[bool] = True
    selects_positions_from_rng: ClassVar[bool] = False
    supports_static_shapes: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        # A subclass that replaces `__call__` does not inherit the guarantees of its parent's implementation.
        if "__call__" in vars(cls) and "supports_static_shapes" not in vars(cls):
            cls.supports_static_shapes = False

    def validate_process(self, process: Process) -> None:
        """Raise a `ValueError` if this sampler cannot reverse `process`."""
        if self.absorbing_only and not process.is_absorbing:
            names = [name for name, sampler_class in SAMPLERS.items() if sampler_class is type(self)]
            raise ValueError(f"The sampler {names[0] if names else type(self).__name__!r} needs absorbing noise.")

    def get_default_num_steps(self, process: Process, time_conditioning: bool, block_length: int) -> int:
        """Return the number of steps for a block of `block_length` tokens, used if `num_inference_steps` is unset."""
        return min(block_length, MAX_DEFAULT_STEPS)

    def get_next_change_level(self, step: Step) -> Tensor | None:
        """Return the level `[batch_size]` at which each sequence next changes, if known. Earlier steps are skipped."""
        return None

    def select_positions(self, step: Step) -> Tensor:
        """Return the mask `[batch_size, width]` of the positions whose logits this step reads."""
        return step.noisy

    @abstractmethod
    def __call__(self, step: Step) -> Tensor | SamplerOutput:
        """Return z_s, of shape `[batch_size, width]`. Changes outside `step.editable` are discarded."""


@dataclass
class AncestralSampler(Sampler):
    """Samples the model's reverse process q(z_s | z_t, x_theta), which is what the NELBO bounds.

    An upper bound on each token's probability of changing is known before the network runs, so most positions are
    rejected without computing their logits.
    """

    revises = False
    selects_positions_from_rng = True
    supports_static_shapes = True

    def get_default_num_steps(self, process: Process, time_conditioning: bool, block_length: int) -> int:
        if process.is_absorbing and not time_conditioning:
            # Steps that change nothing are skipped, so there are never more forward passes than tokens.
            return MAX_DEFAULT_STEPS
        return super().get_default_num_steps(process, time_conditioning, block_length)

    def get_next_change_level(self, step: Step) -> Tensor | None:
        if not step.process.is_absorbing:
            return None
        # Each masked token is unmasked at a uniformly distributed lower level (first-hitting; Zheng et al., 2024).
        return step.level * ((1 - step.noise[..., 0]) * step.noisy).amax(1)

    def select_positions(self, step: Step) -> Tensor:
        change_bound = step.process.compute_change_bound(step.previous, step.level)
        return step.noisy & (step.noise[..., 0] < change_bound[:, None])

    def __call__(self, step: Step) -> SamplerOutput:
        selected = self.select_positions(step)
        sample = step.sample.clone()
        for rows, columns, logits in step.read(selected):
            sample[step.to_device(rows, columns)] = step.draw_reverse(rows, columns, logits, step.previous[rows])
        sample = torch.where(step.to_device(selected)[0], sample, step.sample)
        return SamplerOutput(sample, noisy_mask=step.noisy & ~selected if step.process.is_absorbing else step.noisy)


@dataclass
class RemaskSampler(Sampler):
    """ReMDM-cap (Wang et al., 2025), which masks generated tokens again.

    An unmasked token is masked with probability sigma = min(remask_rate, (1 - alpha_s) / alpha_t). A masked one is
    unmasked with probability (alpha_s - (1 - sigma) alpha_t) / (1 - alpha_t), so the marginals follow the schedule.

    Args:
        remask_rate (`float`, defaults to 0.05): The cap on sigma.
    """

    remask_rate: float = 0.05
    absorbing_only = True
    selects_positions_from_rng = True
    supports_static_shapes = True

    def __post_init__(self) -> None:
        validate_number("remask_rate", self.remask_rate, 0, 1)

    def get_default_num_steps(self, process: Process, time_conditioning: bool, block_length: int) -> int:
        # Revising a token takes additional steps.
        return super().get_default_num_steps(process, time_conditioning, 4 * block_length)

    def _compute_remask_probability(self, step: Step) -> Tensor:
        return (step.previous / (1 - step.level).clamp(min=EPSILON)).clamp(max=self.remask_rate)

    def select_positions(self, step: Step) -> Tensor:
        unmasked_mass = step.level - step.previous + self._compute_remask_probability(step) * (1 - step.level)
        return step.noisy & (step.noise[..., 0] * step.level[:, None] < unmasked_mass[:, None])

    def __call__(self, step: Step) -> SamplerOutput:
        selected = self.select_positions(step)
        remasked = step.noise[..., 0] < self._compute_remask_probability(step)[:, None]
        noisy_mask = (step.noisy | remasked) & ~selected
        drawn = step.sample.clone()
        for rows, columns, logits in step.read(selected):
            drawn[step.to_device(rows, columns)] = step.draw(rows, columns, logits)
        sample = torch.where(step.to_device(selected)[0], drawn, step.sample)
        mask_token_id = cast(AbsorbingProcess, step.process).mask_token_id
        return SamplerOutput(sample.masked_fill_(step.to_device(noisy_mask)[0], mask_token_id), noisy_mask=noisy_mask)


@dataclass
class PredictorCorrectorSampler(Sampler):
    """Duo's Psi-sampler (Deschenaux et al., 2026), for uniform and marginal noise. It takes one forward pass a step.

    With probability kappa a token takes the ancestral step. Otherwise it is denoised fully and noised again to level s:

        z_s ~ kappa q(z_s | z_t, x_theta) + (1 - kappa) (alpha_s q(z_0 | z_t, x_theta) + (1 - alpha_s) pi).

    Both branches have the marginals of the forward process. kappa = 1 - sigma / (1 - alpha_s), where
    sigma = min(corrector_rate, 1 - alpha_s) is the paper's capped schedule, with kappa clipped at 0.

    Args:
        corrector_rate (`float`, defaults to 0.1): The cap on sigma, the probability of noising a token again.
    """

    corrector_rate: float = 0.1
    selects_positions_from_rng = True
    supports_static_shapes = True

    def __post_init__(self) -> None:
        validate_number("corrector_rate", self.corrector_rate, 0, 1)

    def validate_process(self, process: Process) -> None:
        if process.is_absorbing or not isinstance(process, InterpolatingProcess):
            raise ValueError(
                "The sampler 'predictor_corrector' needs uniform or marginal noise. "
                "Under absorbing noise, sampler='remask' is the same rule."
            )

    def get_default_num_steps(self, process: Process, time_conditioning: bool, block_length: int) -> int:
        # Revising a token takes additional steps.
        return super().get_default_num_steps(process, time_conditioning, 4 * block_length)

    def _choose_branches(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Split each token's first random number into a branch and a fresh uniform number.

        Returns:
            The tokens that become pure noise, the level that each other token steps to, and the fresh numbers.
        """
        next_level = step.previous[:, None]
        corrector_prob = (self.corrector_rate / next_level.clamp(min=EPSILON)).clamp(max=1)
        noise_prob = corrector_prob * next_level
        uniforms = step.noise[..., 0]
        is_corrected = uniforms < corrector_prob
        start = torch.where(is_corrected, noise_prob, corrector_prob)
        end = torch.where(is_corrected, corrector_prob, 1)
        return step.editable & (uniforms < noise_prob), next_level * ~is_corrected, (uniforms - start) / (end - start)

    def select_positions(self, step: Step) -> Tensor:
        is_noised, next_levels, uniforms = self._choose_branches(step)
        change_bound = step.process.compute_change_bound(next_levels, step.level[:, None])
        return step.noisy & ~is_noised & (uniforms < change_bound)

    def __call__(self, step: Step) -> SamplerOutput:
        is_noised, next_levels, uniforms = self._choose_branches(step)
        selected = self.select_positions(step)
        step = replace(step, noise=torch.cat([uniforms[..., None], step.noise[..., 1:]], -1))
        drawn = step.sample.clone()
        for rows, columns, logits in step.read(selected):
            drawn[step.to_device(rows, columns)] = step.draw_reverse(rows, columns, logits, next_levels[rows, columns])
        sample = torch.where(step.to_device(selected)[0], drawn, step.sample)
        prior_ids = step.process.sample_prior(*step.to_device(step.noise[..., 1]))
        sample = torch.where(step.to_device(is_noised)[0], prior_ids, sample)
        return SamplerOutput(sample, noisy_mask=step.noisy | is_noised)


@dataclass
class ConfidenceSampler(Sampler):
    """Samples every masked token and keeps the most confident ones (Chang et al., MaskGIT).

    It unmasks as many tokens as the schedule requires, and at least one. Confidence is computed before temperature and
    filtering, which would make every token look certain.

    Args:
        confidence_by (`str`, defaults to "probability"): The probability of the sampled token, the "margin" between
            the two highest probabilities, or exp(-"entropy").
        unmask_rounding (`str`, defaults to "up"): "down" is Dream's schedule (Ye et al., 2025). A step from t to s
            unmasks floor(masks * (1 - s / t)) tokens, possibly none, as t goes from 1 to 0.001. The last takes all.
    """

    confidence_by: str = "probability"
    unmask_rounding: str = field(default="up", kw_only=True)
    absorbing_only = True
    revises = False
    supports_static_shapes = True
    _needs_entropy: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate_choice("confidence_by", self.confidence_by, CONFIDENCE_METRICS)
        validate_choice("unmask_rounding", self.unmask_rounding, UNMASK_ROUNDINGS)

    def get_default_num_steps(self, process: Process, time_conditioning: bool, block_length: int) -> int:
        return max(block_length, MAX_DEFAULT_STEPS)

    def count_unmasked_tokens(self, step: Step, confidence: Tensor, entropy: Tensor) -> Tensor:
        """Return how many tokens `[batch_size]` to unmask.

        Args:
            step (`Step`): The current step.
            confidence (`Tensor` of shape `[batch_size, width]`): In descending order, with -1 for unmasked positions.
            entropy (`Tensor` of shape `[batch_size, width]`): In the same order.
        """
        return self._count_scheduled_tokens(step)

    def _count_scheduled_tokens(self, step: Step) -> Tensor:
        if self.unmask_rounding == "up":
            fraction = 1 - step.previous / step.level.clamp(min=EPSILON)
            return (step.noisy.sum(1) * fraction - 1e-9).ceil().clamp(min=1)
        time = _DREAM_FINAL_TIME + (1 - _DREAM_FINAL_TIME) * step.level
        fraction = (1 - _DREAM_FINAL_TIME) * (step.level - step.previous) / time
        return (step.noisy.sum(1) * fraction.where(step.previous > 0, 1)).floor()

    def select_positions(self, step: Step) -> Tensor:
        if self.unmask_rounding == "up":
            return step.noisy
        return step.noisy & (self._count_scheduled_tokens(step) > 0)[:, None]

    def _score_tokens(self, step: Step, selected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a sampled token, its confidence and the entropy at each masked position."""
        drawn = step.sample.clone()
        confidence = torch.zeros_like(step.noise[..., 0])
        entropy = torch.zeros_like(confidence)
        # Without filtering, `draw` gives the same token from the probabilities, so they can overwrite the logits.
        in_place = step.logits_filter.is_identity or step.logits_filter.is_greedy
        for rows, columns, logits in step.read(selected):
            probs = (
                torch.softmax(logits, -1, out=logits)
                if in_place and not torch.compiler.is_compiling()
                else logits.softmax(-1)
            )
            token_ids = step.draw(rows, columns, logits, probs)
            drawn[rows, columns] = token_ids
            if self._needs_entropy or self.confidence_by == "entropy":
                entropy[rows, columns] = -to_float64(torch.linalg.vecdot(probs, probs.clamp(min=1e-30).log_()))
            if self.confidence_by == "probability":
                scores = to_float64(probs.gather(-1, token_ids.clamp(min=0).to(probs.device)[:, None]))[:, 0]
            elif self.confidence_by == "margin":
                scores = -to_float64(probs.topk(2).values).diff()[:, 0]
            else:
                scores = (-entropy[rows, columns]).exp()
            confidence[rows, columns] = scores
        return drawn, confidence.masked_fill_(~selected, -1), entropy

    def __call__(self, step: Step) -> SamplerOutput:
        selected = self.select_positions(step)
        drawn, confidence, entropy = self._score_tokens(step, selected)
        confidence, order = confidence.sort(dim=1, descending=True, stable=True)
        mask_count = step.noisy.sum(1)
        unmask_count = self.count_unmasked_tokens(step, confidence, entropy.gather(1, order)).minimum(mask_count)
        unmasked = selected & (order.argsort(1) < unmask_count[:, None])
        if step.first_token_autoregressive:
            is_starting = selected[:, :1] & (step.previous > 0)[:, None]
            unmasked = torch.where(is_starting, torch.arange(order.shape[1], device=order.device) == 0, unmasked)
        remaining_count = (mask_count - unmasked.sum(1)).to(step.level.dtype)
        if self.unmask_rounding == "up":
            # The level follows the remaining masks, so that a time-conditioned model receives the true mask rate.
            noise_level = step.level * remaining_count / mask_count.clamp(min=1)
        else:
            # Above this level, every step would unmask nothing.
            noise_level = (step.level - step.previous) * remaining_count.clamp(min=1)
        return SamplerOutput(torch.where(unmasked, drawn, step.sample), noise_level, step.noisy & ~unmasked)


@dataclass
class ThresholdSampler(ConfidenceSampler):
    """Also unmasks every token whose confidence reaches a threshold (Wu et al., Fast-dLLM).

    Args:
        confidence_threshold (`float`, defaults to 0.9): The inclusive threshold.
    """

    confidence_threshold: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_number("confidence_threshold", self.confidence_threshold, 0, 1)

    def count_unmasked_tokens(self, step: Step, confidence: Tensor, entropy: Tensor) -> Tensor:
        scheduled_count = super().count_unmasked_tokens(step, confidence, entropy)
        return scheduled_count.maximum((confidence >= self.confidence_threshold).sum(1))


@dataclass
class EntropyBoundSampler(ConfidenceSampler):
    """Unmasks tokens while sum(entropy) - max(entropy) <= entropy_bound (Ben-Hamu et al., 2025).

    The left side bounds the error of sampling those tokens independently.

    Args:
        entropy_bound (`float`, defaults to 0.1): The bound, in nats.
    """

    entropy_bound: float = 0.1
    _needs_entropy = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_number("entropy_bound", self.entropy_bound)

    def count_unmasked_tokens(self, step: Step, confidence: Tensor, entropy: Tensor) -> Tensor:
        scheduled_count = super().count_unmasked_tokens(step, confidence, entropy)
        return scheduled_count.maximum((entropy.cumsum(1) - entropy.cummax(1).values <= self.entropy_bound).sum(1))


SAMPLERS = Registry[Callable[..., Sampler]](
    "sampler",
    {
        "ancestral": AncestralSampler,
        "confidence": ConfidenceSampler,
        "threshold": ThresholdSampler,
        "entropy_bound": EntropyBoundSampler,
        "remask": RemaskSampler,
        "predictor_corrector": PredictorCorrectorSampler,
    },
)


def register_sampler(name: str, sampler_class: type[Sampler] | None = None) -> Any:
    """Register a sampler, for `generate(sampler=name)`. generation_config.json stores the name and `sampler_options`.

    Args:
        name (`str`): The name that generation configs store.
        sampler_class (`type[Sampler]`, *optional*): The class, whose constructor receives `sampler_options`. Omit it to
            use this function as a decorator.

    Returns:
        `sampler_class`, or a decorator if it was omitted.
    """
    return SAMPLERS.register(name) if sampler_class is None else SAMPLERS.register(name, sampler_class)


def build_sampler(sampler: str | Sampler, **options: object) -> Sampler:
    """Construct a sampler by name.

    Args:
        sampler (`str` or `Sampler`): A built-in name, a name given to `hd.register_sampler`, or an instance.
        **options: Constructor arguments. One that the sampler does not accept is an error.

    Returns:
        `Sampler`: The new sampler, or `sampler` itself if it is an instance.
    """
    factory = None if isinstance(sampler, Sampler) else SAMPLERS.resolve(sampler)
    for option in options:
        names = [name for name, candidate in SAMPLERS.items() if option in signature(candidate).parameters]
        if not names:
            raise ValueError(f"The sampler {sampler!r} has no option {option!r}.")
        if sampler not in names:
            raise ValueError(f"{option} goes with sampler={' or '.join(map(repr, names))}, not with {sampler!r}.")
    instance = sampler if factory is None else factory(**options)
    if not isinstance(instance, Sampler):
        raise ValueError(f"The sampler {sampler!r} must be a subclass of hd.Sampler, got {type(instance).__name__}.")
    return instance
