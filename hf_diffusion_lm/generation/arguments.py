"""The validated arguments of one call to `generate` or `generate_batch`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..diffusion.rng import GeneratorLike, PerSequenceRNG
from ..models.classifier import DiffusionClassifier
from ..models.special_tokens import validate_tokenizer
from ..validation import validate_integer
from .automata.automaton import TokenAutomaton
from .automata.constraint import TokenContexts, resolve_automaton
from .cache_policy import CachePolicy, select_cache_policy
from .configuration import NOTHING_TO_GUIDE, DiffusionGenerationConfig, convert_to_list, validate_option_conflicts
from .constraints import LogitsProcessorFn
from .inputs import AllowedTokens, GenerationInputs, Seed
from .samplers import Sampler
from .stopping_criteria import StoppingCriterion

if TYPE_CHECKING:
    from ..models.modeling import DiffusionLM

# The arguments that apply to a whole call and are not saved in a generation config.
RUNTIME_ARGUMENTS = (
    "strength",
    "classifier",
    "logits_processor",
    "stopping_criteria",
    "reward_fn",
    "seed",
    "generator",
)

RewardFn = Callable[[list[str]], Sequence[float] | Tensor]
DecodeFn = Callable[[list[int]], str]


@dataclass(frozen=True)
class PromptBatch:
    """The arguments that differ between sequences. Each has one entry for each sequence to generate.

    Attributes:
        inputs (`GenerationInputs`): The prompts and the positions to generate.
        negative_inputs (`GenerationInputs`, *optional*): The same for the negative prompts.
        class_labels (`Tensor` of shape `[batch_size]`, *optional*): Classes of the model, or else of the classifier.
        allowed_tokens (`Sequence[AllowedTokens | None]`): Per-position constraints.
        stop_strings (`Sequence[Sequence[str]]`): The strings that end each sequence.
        rng (`PerSequenceRNG`): The random streams.
        token_contexts (`Sequence[TokenContexts | None]`, *optional*): See `GenerationRequest`.
        decode_fns (`Sequence[DecodeFn | None]`, *optional*): See `GenerationRequest`.
    """

    inputs: GenerationInputs
    negative_inputs: GenerationInputs | None
    class_labels: Tensor | None
    allowed_tokens: Sequence[AllowedTokens | None]
    stop_strings: Sequence[Sequence[str]]
    rng: PerSequenceRNG
    token_contexts: Sequence[TokenContexts | None] | None = None
    decode_fns: Sequence[DecodeFn | None] | None = None

    def select(self, indices: Tensor) -> Self:
        """Return the sequences at `indices`."""

        def select_items(items: Sequence[Any] | None) -> Any:
            return None if items is None else [items[index] for index in indices.tolist()]

        rng = PerSequenceRNG(self.rng.keys[indices])
        rng.counter = self.rng.counter
        return type(self)(
            inputs=self.inputs.select(indices),
            negative_inputs=None if self.negative_inputs is None else self.negative_inputs.select(indices),
            class_labels=None if self.class_labels is None else self.class_labels[indices],
            allowed_tokens=select_items(self.allowed_tokens),
            stop_strings=select_items(self.stop_strings),
            rng=rng,
            token_contexts=select_items(self.token_contexts),
            decode_fns=select_items(self.decode_fns),
        )

    def has_condition(self, model: "DiffusionLM") -> bool:
        """Return whether any sequence has a label, a prompt or a negative prompt for classifier-free guidance."""
        if self.class_labels is not None and torch.any(self.class_labels != (model.config.num_classes or 0)):
            return True
        return self.negative_inputs is not None or bool(self.inputs.get_prompt_mask(model.config).any())


@dataclass(frozen=True)
class GenerationArguments:
    """The arguments that all sequences of a call share. `generate` describes them.

    Attributes:
        generation_config (`DiffusionGenerationConfig`): The saved defaults, with the call's options applied.
        explicit_options (`Mapping[str, Any]`): The options that the call itself set.
    """

    generation_config: DiffusionGenerationConfig
    explicit_options: Mapping[str, Any]
    sampler: Sampler
    policy_class: type[CachePolicy]
    strength: float | None
    classifier: DiffusionClassifier | None
    logits_processors: Sequence[LogitsProcessorFn]
    stopping_criteria: Sequence[StoppingCriterion]
    tokenizer: PreTrainedTokenizerBase | None
    seed: Seed
    generator: GeneratorLike
    automaton: TokenAutomaton | None
    reward_fn: RewardFn | None

    @classmethod
    def resolve(
        cls,
        model: "DiffusionLM",
        generation_config: DiffusionGenerationConfig | None,
        tokenizer: PreTrainedTokenizerBase | None,
        has_negative_prompt: bool,
        options: Mapping[str, Any],
    ) -> Self:
        """Validate a call's `options`, which hold generation options and `RUNTIME_ARGUMENTS`."""
        if not isinstance(generation_config, DiffusionGenerationConfig | None):
            raise ValueError("generation_config must be a DiffusionGenerationConfig. Or pass options as keywords.")
        if not isinstance(options.get("classifier"), DiffusionClassifier | None):
            raise ValueError("classifier must be a DiffusionClassifier: load one with its from_pretrained.")
        config_options = {name: value for name, value in options.items() if name not in RUNTIME_ARGUMENTS}
        generation_config = (generation_config or model.generation_config).overridden(**config_options)
        validate_option_conflicts(options, generation_config, has_negative_prompt)
        for token_id in generation_config.end_markers:
            validate_integer("eos_token_id", token_id, 0, model.config.vocab_size - 1)
        validate_integer("pad_token_id", generation_config.pad_token_id or 0, 0, model.config.vocab_size - 1)
        callables = {name: convert_to_list(options.get(name)) for name in ("logits_processor", "stopping_criteria")}
        for name, values in callables.items():
            if not all(map(callable, values)):
                raise ValueError(f"{name} must be a callable or a list of callables, got {options[name]!r:.80}.")
        sampler = generation_config.build_sampler()
        sampler.validate_process(model.config.get_process())
        if tokenizer is not None:
            validate_tokenizer(model.config, tokenizer)
        if options.get("reward_fn") is not None and not callable(options["reward_fn"]):
            raise ValueError(f"reward_fn must be a function of a list of texts, got {options['reward_fn']!r:.80}.")
        automaton = None
        if generation_config.constraint_name:
            automaton = resolve_automaton(model.config, generation_config, tokenizer or model.tokenizer)
        return cls(
            generation_config=generation_config,
            explicit_options={name: value for name, value in options.items() if value is not None},
            sampler=sampler,
            policy_class=select_cache_policy(model, generation_config, is_edit=options.get("strength") is not None),
            strength=options.get("strength"),
            classifier=options.get("classifier"),
            logits_processors=callables["logits_processor"],
            stopping_criteria=callables["stopping_criteria"],
            tokenizer=tokenizer,
            seed=options.get("seed"),
            generator=options.get("generator"),
            automaton=automaton,
            reward_fn=options.get("reward_fn"),
        )

    def with_options(self, has_negative_prompt: bool, **options: object) -> Self:
        """Return the arguments with the generation options of one request applied."""
        options = {name: value for name, value in options.items() if value is not None}
        explicit_options = {**self.explicit_options, **options}
        generation_config = self.generation_config.overridden(**options) if options else self.generation_config
        validate_option_conflicts(explicit_options, generation_config, has_negative_prompt)
        return replace(self, generation_config=generation_config, explicit_options=explicit_options)

    @property
    def is_length_requested(self) -> bool:
        """Whether the number of new tokens comes from the call, and not from a saved default."""
        return "max_new_tokens" in self.explicit_options or "max_length" in self.explicit_options

    def validate_guidance(self, model: "DiffusionLM", batches: Sequence[PromptBatch]) -> None:
        """Raise a `ValueError` if the call asks for guidance and none of `batches` has a condition."""
        is_requested = "guidance_scale" in self.explicit_options and self.generation_config.guidance_scale != 1
        if is_requested and self.classifier is None and not any(batch.has_condition(model) for batch in batches):
            raise ValueError(NOTHING_TO_GUIDE)
