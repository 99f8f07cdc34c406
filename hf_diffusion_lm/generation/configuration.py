"""`DiffusionGenerationConfig` and `OPTIONS`, the table of generation options."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from transformers import GenerationConfig, PreTrainedConfig

from ..diffusion.configuration import MAX_STEPS
from ..validation import (
    MAX_BATCH_SIZE,
    MAX_SEQUENCES,
    validate_choice,
    validate_integer,
    validate_number,
    validate_options,
)
from .automata.automaton import TokenAutomaton
from .filters import LogitsFilter
from .samplers import CONFIDENCE_METRICS, UNMASK_ROUNDINGS, AncestralSampler, Sampler, build_sampler

T = TypeVar("T")


@dataclass(frozen=True)
class GenerationOption:
    """The description of one option, from which its validation and its command-line flag are derived.

    Args:
        group (`str`): The section of `--help`. The groups "sampling" and "sampler" are validated by `LogitsFilter` and
            by the sampler, which can also be constructed directly.
        type (`type`): The type of the value, or of each element if `is_list`.
        help (`str`): The help text.
        choices (`tuple[str, ...]`, *optional*): The accepted values.
        is_list (`bool`): Whether the option accepts a list.
        bounds (`tuple[float, float]`, *optional*): The inclusive range of a number.
    """

    group: str
    type: type
    help: str
    choices: tuple[str, ...] | None = None
    is_list: bool = False
    bounds: tuple[int, float] | None = None


OPTIONS = {
    "max_new_tokens": GenerationOption(
        "length", int, "Number of tokens to append. Default: all that fit in the context.", bounds=(0, math.inf)
    ),
    "max_length": GenerationOption(
        "length", int, "Length of the prompt plus the new tokens, in place of max_new_tokens.", bounds=(1, math.inf)
    ),
    "min_new_tokens": GenerationOption(
        "length", int, "Number of leading new tokens that cannot be an EOS token.", bounds=(0, math.inf)
    ),
    "num_inference_steps": GenerationOption(
        "length",
        int,
        "Total number of denoising steps over all blocks. Default: the model's, or else the sampler's.",
        bounds=(1, MAX_STEPS),
    ),
    "num_return_sequences": GenerationOption(
        "length", int, "Number of samples per prompt. Default: 1.", bounds=(1, MAX_SEQUENCES)
    ),
    "block_length": GenerationOption(
        "length", int, "Generate left to right in blocks of this many tokens.", bounds=(1, math.inf)
    ),
    "block_alignment": GenerationOption(
        "length",
        str,
        "Count block_length from the end of the prompt (default) or from position 0.",
        choices=("prompt_end", "sequence_start"),
    ),
    "first_token_autoregressive": GenerationOption(
        "length", bool, "With a block_size and a confidence sampler, unmask each block's first token first and alone."
    ),
    "couple_eos": GenerationOption(
        "length", bool, "False samples a record's EOS tokens independently, which shortens it in few steps."
    ),
    "do_sample": GenerationOption("sampling", bool, "False selects the most probable token, like temperature 0."),
    "temperature": GenerationOption("sampling", float, "Softmax temperature; 0 is greedy decoding. Default: 1."),
    "top_k": GenerationOption("sampling", int, "Sample from the k most probable tokens only."),
    "top_p": GenerationOption("sampling", float, "Sample from the most probable tokens with this total probability."),
    "min_p": GenerationOption("sampling", float, "Drop tokens below this fraction of the highest probability."),
    "suppress_tokens": GenerationOption("sampling", int, "Tokens that are never generated.", is_list=True),
    "sampler": GenerationOption(
        "sampler",
        str,
        "ancestral (default), confidence, threshold, entropy_bound, remask, predictor_corrector or a registered name.",
    ),
    "confidence_by": GenerationOption(
        "sampler", str, "Metric that ranks masked tokens. Default: probability.", choices=CONFIDENCE_METRICS
    ),
    "unmask_rounding": GenerationOption(
        "sampler", str, "Round each step's token count up (default), or down as Dream does.", choices=UNMASK_ROUNDINGS
    ),
    "confidence_threshold": GenerationOption(
        "sampler", float, "The threshold sampler unmasks every token with at least this confidence. Default: 0.9."
    ),
    "entropy_bound": GenerationOption(
        "sampler", float, "The entropy_bound sampler's limit on one step's error, in nats. Default: 0.1."
    ),
    "remask_rate": GenerationOption(
        "sampler", float, "The remask sampler's probability of masking a generated token again. Default: 0.05."
    ),
    "corrector_rate": GenerationOption(
        "sampler", float, "The predictor_corrector sampler's probability of noising a token again. Default: 0.1."
    ),
    "sampler_options": GenerationOption("sampler", dict, "Constructor arguments of a registered sampler."),
    "eos_token_id": GenerationOption(
        "stopping", int, "Tokens that end a sequence. Default: the model's.", is_list=True
    ),
    "pad_token_id": GenerationOption("stopping", int, "Token that follows a sequence's end. Default: the model's."),
    "stop_strings": GenerationOption("stopping", str, "Strings that end a sequence once generated.", is_list=True),
    "guidance_scale": GenerationOption(
        "guidance", float, "Guidance strength: 0 ignores the condition, 1 is plain conditioning.", bounds=(-1000, 1000)
    ),
    "guidance_rule": GenerationOption(
        "guidance", str, "Guide the clean token's logits (default) or the reverse step.", choices=("logits", "step")
    ),
    "classifier_method": GenerationOption(
        "guidance",
        str,
        "How a classifier scores each token. Default: exact up to 256 tokens in the vocabulary, else first_order.",
        choices=("exact", "first_order"),
    ),
    "num_particles": GenerationOption(
        "guidance", int, "Number of particles per sample for reward_fn. Default: 8.", bounds=(1, MAX_BATCH_SIZE)
    ),
    "num_reward_samples": GenerationOption(
        "guidance", int, "Number of predicted texts that score an unfinished particle. Default: 4.", bounds=(1, 256)
    ),
    "reward_temperature": GenerationOption(
        "guidance", float, "Samples are weighted by exp(reward / reward_temperature). Default: 1."
    ),
    "regex": GenerationOption("constraints", str, "A regular expression that the generated text fully matches."),
    "json_schema": GenerationOption("constraints", dict, "A JSON schema under which the generated text is valid."),
    "automaton": GenerationOption("constraints", str, "smiles closes rings and branches, and limits valences."),
    "constraint_scope": GenerationOption(
        "constraints",
        str,
        "Constrain the generated_text alone (default) or the full_text with the prompt (default for smiles).",
        choices=("generated_text", "full_text"),
    ),
    "use_cache": GenerationOption("cache", bool, "False disables the exact KV cache of a model with a block_size."),
    "cache_policy": GenerationOption(
        "cache",
        str,
        "Approximate KV cache for a full-attention model. Requires block_length, and changes the output.",
        choices=("prefix", "dual"),
    ),
}
NOTHING_TO_GUIDE = "guidance_scale needs something to guide by: a label, a prompt, a negative prompt or a classifier."

CONSTRAINT_OPTIONS = ("regex", "json_schema", "automaton")
_FILTER_OPTIONS = ("temperature", "top_k", "top_p", "min_p")
_SAMPLER_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.group == "sampler" and name != "sampler")
# Attributes that transformers sets on every generation config.
_METADATA_FIELDS = ("bos_token_id", "transformers_version", "_commit_hash", "_from_model_config")
# The option names of LLaDA's, Dream's and Fast-dLLM's reference code.
_FOREIGN_OPTIONS = {
    "gen_length": "max_new_tokens",
    "steps": "num_inference_steps",
    "remasking": "sampler='confidence' for 'low_confidence', or sampler='ancestral' for 'random'",
    "alg": "sampler='ancestral' for 'origin', or else sampler='confidence' with confidence_by",
    "cfg_scale": "guidance_scale, which equals cfg_scale + 1",
    "threshold": "sampler='threshold' with confidence_threshold",
    "small_block_size": "block_length, with block_alignment='sequence_start'",
    "sub_block_length": "block_length, with block_alignment='sequence_start'",
    "dual_cache": "cache_policy='dual'",
    "output_history": "callback, or return_trajectory in the pipeline",
    "mask_id": "mask_token_id in from_pretrained",
}
_CONFLICTING_OPTIONS = (
    ("strength", "max_new_tokens"),
    ("strength", "max_length"),
    ("strength", "block_length"),
    ("strength", "stop_strings"),
    ("strength", "stopping_criteria"),
    ("strength", "cache_policy"),
    ("strength", "a negative prompt"),
    ("classifier", "a negative prompt"),
    ("max_new_tokens", "max_length"),
    ("seed", "generator"),
)


class DiffusionGenerationConfig(GenerationConfig):
    """A model's generation defaults, saved as generation_config.json.

    Args:
        **options: Any of `OPTIONS`. `None` selects the library's default, and an unknown name is an error.
    """

    def __init__(self, **options: Any) -> None:
        validate_option_names("generation", options, _METADATA_FIELDS)
        for name in (*OPTIONS, *_METADATA_FIELDS):
            setattr(self, name, options.get(name))
        if hasattr(self.json_schema, "model_json_schema"):
            self.json_schema: Any = self.json_schema.model_json_schema()  # a pydantic model
        self.validate()

    @classmethod
    def from_model_config(cls, config: PreTrainedConfig) -> Self:
        """Return the defaults of a model that has no generation_config.json."""
        return cls(eos_token_id=config.eos_token_id, pad_token_id=config.pad_token_id)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Self:
        """Read the keys of `config_dict` that are in `OPTIONS`. Other libraries write further keys to the same file."""
        return cls(**{name: value for name, value in (config_dict | options).items() if name in OPTIONS})

    def to_diff_dict(self, names: Iterable[str] = OPTIONS) -> dict[str, Any]:
        """Return those of the options `names` that are set."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def overridden(self, **options: Any) -> Self:
        """Return a copy with `options` applied. Saved values that would conflict with `options` are dropped."""
        validate_option_names("generation", options)
        options = {name: value for name, value in options.items() if value is not None}
        dropped: list[str] = []
        if options.get("sampler", self.sampler) != self.sampler:
            dropped += _SAMPLER_OPTIONS
        if "max_new_tokens" in options or "max_length" in options:
            dropped += ["max_new_tokens", "max_length"]
        if not options.keys().isdisjoint(CONSTRAINT_OPTIONS):
            dropped += CONSTRAINT_OPTIONS
            if self.suppress_tokens is not None:
                # A model that was trained on one document suppresses EOS, but a match must be able to end.
                kept_ids = [token_id for token_id in self.suppress_tokens if token_id not in self.end_markers]
                options.setdefault("suppress_tokens", kept_ids)
        if "temperature" in options:
            dropped.append("do_sample")
        if options.get("do_sample") and self.temperature == 0:
            dropped.append("temperature")
        if options.get("use_cache") is False:
            dropped.append("cache_policy")
        return type(self)(**self.to_diff_dict() | dict.fromkeys(dropped) | options)

    def validate(self, **_: object) -> None:
        """Raise a `ValueError` if an option is invalid or conflicts with another."""
        for name, value in self.to_diff_dict().items():
            option = OPTIONS[name]
            if option.choices is not None:
                validate_choice(name, value, option.choices)
            elif option.bounds is not None:
                (validate_integer if option.type is int else validate_number)(name, value, *option.bounds)
            elif option.type in (bool, dict) and not isinstance(value, option.type):
                raise ValueError(f"{name} must be a {option.type.__name__}, got {value!r}.")
        if not all(isinstance(stop, str) and stop for stop in self.stops):
            raise ValueError(f"stop_strings must be a string or a list of them, none empty, got {self.stop_strings!r}.")
        if self.do_sample and self.temperature == 0:
            raise ValueError("do_sample=True conflicts with temperature=0, which is greedy decoding.")
        if self.cache_policy is not None and self.use_cache is False:
            raise ValueError(f"cache_policy={self.cache_policy!r} conflicts with use_cache=False.")
        self._validate_constraint()
        if self.reward_temperature is not None:
            validate_number("reward_temperature", self.reward_temperature, exclusive_minimum=True)
        self.build_filter()
        if not isinstance(self.build_sampler(), AncestralSampler) and self.guidance_rule == "step":
            raise ValueError(f"guidance_rule='step' goes with sampler='ancestral', not with {self.sampler!r}.")

    def _validate_constraint(self) -> None:
        names = list(self.to_diff_dict(CONSTRAINT_OPTIONS))
        if len(names) > 1:
            raise ValueError(f"Give {names[0]} or {names[1]}, not both.")
        if not isinstance(self.regex, str | None):
            raise ValueError(f"regex must be a string, got {self.regex!r:.80}.")
        if not isinstance(self.automaton, TokenAutomaton | None) and self.automaton != "smiles":
            raise ValueError(f"automaton must be 'smiles' or a TokenAutomaton, got {self.automaton!r:.80}.")
        if names and self.stops:
            raise ValueError(f"stop_strings could cut a match of {names[0]} short: omit it, or pass stop_strings=[].")

    @property
    def constraint_name(self) -> str:
        """Which of `regex`, `json_schema` and `automaton` is set, or an empty string."""
        return next(iter(self.to_diff_dict(CONSTRAINT_OPTIONS)), "")

    def build_sampler(self) -> Sampler:
        """Return the sampler that the options describe."""
        options = self.to_diff_dict(_SAMPLER_OPTIONS)
        custom_options = options.pop("sampler_options", {})
        return build_sampler("ancestral" if self.sampler is None else self.sampler, **custom_options | options)

    def build_filter(self) -> LogitsFilter:
        """Return the temperature and the top-k, top-p and min-p filters that the options describe."""
        logits_filter = LogitsFilter(**self.to_diff_dict(_FILTER_OPTIONS))
        return LogitsFilter(temperature=0) if self.do_sample is False else logits_filter

    def get_requested_new_tokens(self, prompt_length: int) -> int | None:
        """Return `max_new_tokens`, or else what `max_length` leaves after the prompt. `None` if neither is set."""
        if self.max_new_tokens is not None or self.max_length is None:
            return self.max_new_tokens
        if prompt_length > self.max_length:
            raise ValueError(f"The prompt has {prompt_length} tokens, which exceeds max_length={self.max_length}.")
        return self.max_length - prompt_length

    @property
    def end_markers(self) -> list[int]:
        """`eos_token_id` as a list."""
        return convert_to_list(self.eos_token_id)

    @property
    def stops(self) -> list[str]:
        """`stop_strings` as a list."""
        return convert_to_list(self.stop_strings)


def convert_to_list(value: T | list[T] | tuple[T, ...] | None) -> list[T]:
    """Normalize an option that accepts `None`, one value or a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def validate_option_names(owner: str, names: Collection[str], extra_names: Collection[str] = ()) -> None:
    """Raise a `ValueError` for a name in neither `OPTIONS` nor `extra_names`, and give its equivalent if it has one."""
    for name in names:
        if name in _FOREIGN_OPTIONS:
            raise ValueError(f"Unknown {owner} option {name!r}. Use {_FOREIGN_OPTIONS[name]}.")
    validate_options(owner, names, [*OPTIONS, *extra_names])


def validate_option_conflicts(
    call_options: Mapping[str, Any], generation_config: DiffusionGenerationConfig, has_negative_prompt: bool
) -> None:
    """Raise a `ValueError` if arguments of one call conflict. A saved default that the call does not use is no error.

    Args:
        call_options (`Mapping[str, Any]`): The call's own arguments.
        generation_config (`DiffusionGenerationConfig`): The saved defaults, with those arguments applied.
        has_negative_prompt (`bool`): Whether the call has a negative prompt.
    """
    names = {name for name, value in call_options.items() if value is not None}
    if has_negative_prompt:
        names.add("a negative prompt")
    for first, second in _CONFLICTING_OPTIONS:
        if first in names and second in names:
            raise ValueError(f"Give {first} or {second}, not both.")
    if "classifier_method" in names and "classifier" not in names:
        raise ValueError("classifier_method goes with classifier.")
    if "reward_fn" not in names:
        for name in names & {"num_particles", "num_reward_samples", "reward_temperature"}:
            raise ValueError(f"{name} goes with reward_fn.")
    if "constraint_scope" in names and not generation_config.constraint_name:
        raise ValueError("constraint_scope goes with regex, json_schema or automaton.")
    if generation_config.guidance_scale is None and "classifier" not in names:
        for name in names & {"guidance_rule", "a negative prompt"}:
            raise ValueError(f"Give guidance_scale too: without it {name} has no effect.")
    if "strength" in names:
        validate_number("strength", call_options["strength"], 0, 1)
