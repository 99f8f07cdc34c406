"""The "discrete-diffusion-generation" pipeline."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer, Pipeline, PreTrainedTokenizerBase
from transformers.pipelines import PIPELINE_REGISTRY

from .. import distributed
from ..data.chats import Chat, Tools
from ..data.encoding import get_unknown_token_id
from ..devices import use_cpu_default_device
from ..diffusion.rng import PerSequenceRNG
from ..generation.arguments import RUNTIME_ARGUMENTS, GenerationArguments
from ..generation.configuration import (
    NOTHING_TO_GUIDE,
    OPTIONS,
    DiffusionGenerationConfig,
    convert_to_list,
    validate_option_conflicts,
    validate_option_names,
)
from ..generation.spans import validate_span_options
from ..models.classifier import DiffusionClassifier
from ..models.configuration import DiffusionLMConfig
from ..models.modeling import DiffusionLM
from ..models.special_tokens import validate_tokenizer
from ..models.value_conditioning import convert_value_to_class_id
from ..validation import (
    MAX_BATCH_SIZE,
    MAX_SEQUENCES,
    broadcast_to_batch,
    validate_choice,
    validate_integer,
    validate_model_path,
)
from .loading import DiffusionModelLoader
from .prompts import PromptProcessor
from .requests import (
    IndexedResult,
    PreparedPrompt,
    build_request,
    collect_prompts,
    create_keys,
    gather_results,
    is_list_of_mappings,
)
from .variable_spans import sample_prompt_variants
from .visualization.trajectory import Trajectory

TASK = "discrete-diffusion-generation"
DEFAULT_MODEL = "answerdotai/ModernBERT-base"
# The options beyond generation's table: those passed unchanged to `generate_batch`, and those handled here.
_FORWARDED_OPTIONS = (
    *(name for name in RUNTIME_ARGUMENTS if name not in ("seed", "generator")),
    "streamer",
    "callback",
)
_PER_PROMPT_OPTIONS = ("label", "value", "negative_prompt", "allowed_tokens", "tools")
_PIPELINE_OPTIONS = ("seed", "generator", "infill", "batch_size", "return_full_text", "return_trajectory")
_LENGTH_OPTIONS = {"max_new_tokens", "max_length"}
_CPU_BATCH_TOKENS = 2**13
_ACCELERATOR_BATCH_TOKENS = 2**16


class DiscreteDiffusionPipeline(Pipeline):
    """Generates, continues, infills and edits text, and answers chats. docs/pipeline.md lists the options.

    Args:
        model (`DiffusionLM`): The model.
        tokenizer (`PreTrainedTokenizerBase` or `str`, *optional*): Defaults to `model.tokenizer`.
        torch_compile (`bool`): Call `model.compile(static_shapes=True)`.
        options: Arguments of `transformers.Pipeline`, such as `device`, and defaults for the options of each call.
    """

    _load_tokenizer = False
    _load_processor = False
    _load_image_processor = False
    _load_video_processor = False
    _load_feature_extractor = False

    def __init__(
        self,
        model: DiffusionLM,
        tokenizer: PreTrainedTokenizerBase | str | None = None,
        *,
        torch_compile: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(model.config, DiffusionLMConfig) or isinstance(model, DiffusionClassifier):
            raise ValueError(f"A {type(model).__name__} is not a diffusion model: see DiffusionLM.from_backbone.")
        if isinstance(tokenizer, str):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
        if tokenizer is None:
            tokenizer = model.tokenizer
        if tokenizer is None:
            raise ValueError("This model was saved with no tokenizer: pass tokenizer=.")
        validate_tokenizer(model.config, tokenizer)
        if getattr(model, "hf_device_map", None) is not None and options.get("device") == model.device:
            # The base class rejects any `device` for a dispatched model, even its current one.
            del options["device"]
        super().__init__(model, tokenizer, **options)
        self._prompt_processor = PromptProcessor(model.config, tokenizer)
        self.detokenizer = self._prompt_processor.detokenizer
        if torch_compile:
            model.compile(static_shapes=True)

    def __call__(self, inputs: str | Chat | Iterable[str | Chat] | None = None, **options: Any) -> list[Any]:
        """Generate text.

        Args:
            inputs (`str`, `Chat` or an iterable of them, *optional*): The prompts. `[MASK*n]` in a text is a span of n
                tokens to infill, and `[MASK*m-n]` one of m to n tokens.
            options: Generation options, and the pipeline's own.

        Returns:
            For one prompt or none, a list of `{"generated_text": ...}`, one per sample. For an iterable of prompts, a
            list of such lists.
        """
        options = self._merge_options(options)
        prompts, is_batch = collect_prompts(inputs, options.get("label", options.get("value")))
        outputs: list[list[dict[str, Any]]] = [[] for _ in prompts]
        results = chain.from_iterable(self._generate(prompts, options, across_ranks=False))
        for prompt_index, _, result in sorted(results, key=lambda result: result[:2]):
            outputs[prompt_index].append(result)
        return outputs if is_batch else outputs[0]

    def batches(
        self, inputs: str | Chat | Iterable[str | Chat] | None = None, across_ranks: bool = False, **options: Any
    ) -> Iterator[list[IndexedResult]]:
        """Validate the inputs, and return an iterator that generates the results of `__call__` as they finish.

        Args:
            inputs: As for `__call__`.
            across_ranks (`bool`): Shard the work over the ranks. Each must make the same call, and gets all results.
            options: As for `__call__`.

        Returns:
            `Iterator[list[IndexedResult]]`: Lists of (prompt index, sample index, result), in order of completion.
        """
        options = self._merge_options(options)
        prompts, _ = collect_prompts(inputs, options.get("label", options.get("value")))
        return self._generate(prompts, options, across_ranks)

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        validate_option_names("pipeline", options, (*_FORWARDED_OPTIONS, *_PER_PROMPT_OPTIONS, *_PIPELINE_OPTIONS))
        classifier = options.get("classifier")
        if isinstance(classifier, str | os.PathLike):
            validate_model_path(classifier)
            options["classifier"] = DiffusionClassifier.from_pretrained(classifier).to(self.model.device)
        return {}, options, {}

    def _merge_options(self, call_options: dict[str, Any]) -> dict[str, Any]:
        """Apply a call's options to the pipeline's defaults, and drop those that are None."""
        defaults = {"batch_size": self._batch_size} | self._forward_params
        if any(call_options.get(name) is not None for name in _LENGTH_OPTIONS):
            defaults |= dict.fromkeys(_LENGTH_OPTIONS)
        options = defaults | self._sanitize_parameters(**call_options)[1]
        for name in ("label", "value", "seed"):
            if hasattr(options.get(name), "tolist"):
                options[name] = options[name].tolist()
        if options.get("suppress_tokens") is not None:
            tokens = options["suppress_tokens"]
            options["suppress_tokens"] = self._prompt_processor.convert_tokens_to_ids("suppress_tokens", tokens)
        return {name: value for name, value in options.items() if value is not None}

    @use_cpu_default_device()
    def _generate(
        self, prompts: list[str | Chat], options: dict[str, Any], across_ranks: bool
    ) -> Iterator[list[IndexedResult]]:
        config = self.model.generation_config.overridden(**{name: options.get(name) for name in OPTIONS})
        validate_option_conflicts(options, config, "negative_prompt" in options)
        if config.guidance_scale == 1:
            # The negative prompt has weight 0, and would only reduce the available context.
            options.pop("negative_prompt", None)
        num_samples = config.num_return_sequences or 1
        sequence_count = len(prompts) * num_samples
        validate_integer("The number of prompts times num_return_sequences", sequence_count, 0, MAX_SEQUENCES)
        if "batch_size" in options:
            validate_integer("batch_size", options["batch_size"], 1, MAX_BATCH_SIZE)
        if "streamer" in options and sequence_count > 1:
            raise ValueError(f"A streamer takes one sequence at a time, got {sequence_count}. Use a callback instead.")

        prepared = self.preprocess(prompts, config, options)
        keys = create_keys(prepared, num_samples, options.get("seed"), options.get("generator"))
        sequences = []
        for prompt, prompt_keys in zip(prepared, keys.split(num_samples), strict=False):
            sequences += self._create_samples(prompt, prompt_keys, config, options)
        rank, world_size = distributed.get_shard_info(across_ranks)
        # Sorting gives each rank a similar share of long sequences.
        order = sorted(range(sequence_count), key=lambda index: len(sequences[index].encoded.input_ids))
        # A masked span and a continuation suppress different tokens, so each kind has its own call.
        groups: dict[bool, list[int]] = {}
        for index in order[rank::world_size]:
            groups.setdefault(sequences[index].encoded.is_continuation, []).append(index)
        iterators = []
        for indices in groups.values():
            try:
                iterators.append(self._forward(sequences, indices, keys[indices], config, options))
            except ValueError as error:
                # `generate_batch` names a request by its index in the group.
                match = re.match(r"Request (\d+): ", str(error))
                if match is None:
                    raise
                prefix = f"Prompt {indices[int(match[1])] // num_samples}: " if len(prompts) > 1 else ""
                raise ValueError(prefix + str(error)[match.end() :]) from None
        results = chain.from_iterable(iterators)
        return gather_results(results) if world_size > 1 else results

    def preprocess(
        self, prompts: list[str | Chat], config: DiffusionGenerationConfig, options: Mapping[str, Any]
    ) -> list[PreparedPrompt]:
        """Encode and validate every prompt. An error names the prompt's index if there are several."""
        self._prompt_processor.update_template()
        per_prompt_values = []
        for name in _PER_PROMPT_OPTIONS:
            value = options.get(name)
            is_shared_list = name in ("negative_prompt", "tools") and is_list_of_mappings(value)
            per_prompt_values.append(
                broadcast_to_batch(name, [value] * len(prompts) if is_shared_list else value, len(prompts))
            )
        prepared = []
        for index, (prompt, *values) in enumerate(zip(prompts, *per_prompt_values, strict=True)):
            try:
                prepared.append(self._prepare_prompt(prompt, config, options, *values))
            except ValueError as error:
                if len(prompts) == 1:
                    raise
                raise ValueError(f"Prompt {index}: {error}") from None
        if options.get("guidance_scale", 1) != 1 and prepared and not any(map(self._is_conditioned, prepared)):
            raise ValueError(NOTHING_TO_GUIDE)
        return prepared

    def _prepare_prompt(
        self,
        prompt: str | Chat,
        config: DiffusionGenerationConfig,
        options: Mapping[str, Any],
        label: object,
        value: object,
        negative_prompt: str | Chat | None,
        allowed_tokens: Any,
        tools: Tools | None,
    ) -> PreparedPrompt:
        processor = self._prompt_processor
        infill = options.get("infill", True)
        is_valid_negative_prompt = isinstance(negative_prompt, str) or is_list_of_mappings(negative_prompt)
        if "negative_prompt" in options and not is_valid_negative_prompt:
            raise ValueError(f"negative_prompt must be a text or a chat, or one per prompt, got {negative_prompt!r}.")
        if "strength" in options:
            encoded = processor.encode_edit(prompt, infill)
        else:
            encoded = processor.encode_prompt(
                prompt,
                config,
                is_length_explicit=not _LENGTH_OPTIONS.isdisjoint(options),
                infill=infill,
                negative_prompt=negative_prompt,
                tools=tools,
            )
        if isinstance(allowed_tokens, Mapping):
            allowed_tokens = {
                position: processor.convert_tokens_to_ids(f"allowed_tokens[{position}]", tokens)
                for position, tokens in allowed_tokens.items()
            }
        return PreparedPrompt(encoded, self._get_class_id(label, value, options.get("classifier")), allowed_tokens)

    def _create_samples(
        self, prompt: PreparedPrompt, keys: Tensor, config: DiffusionGenerationConfig, options: Mapping[str, Any]
    ) -> list[PreparedPrompt]:
        """Return the prompt once for each of `keys`, with a length for each span of variable length."""
        if not any(span.min_length for span in prompt.encoded.spans):
            return [prompt] * len(keys)
        validate_span_options(allowed_tokens=prompt.allowed_tokens)
        classifier_options = {"classifier": options.get("classifier")}
        arguments = GenerationArguments.resolve(self.model, config, self.tokenizer, False, classifier_options)
        variants = sample_prompt_variants(
            self.model, arguments, self._prompt_processor, prompt.encoded, prompt.class_id, keys
        )
        return [replace(prompt, encoded=encoded, allowed_tokens=allowed_tokens) for encoded, allowed_tokens in variants]

    def _is_conditioned(self, prompt: PreparedPrompt) -> bool:
        if prompt.class_id is not None or prompt.encoded.negative_prompt is not None:
            return True
        return bool(prompt.encoded.inputs.get_prompt_mask(self.model.config).any())

    def _get_class_id(self, label: object, value: object, classifier: DiffusionClassifier | None) -> int | None:
        if value is not None:
            if label is not None or classifier is not None:
                raise ValueError(f"Give value or {'classifier' if label is None else 'label'}, not both.")
            return convert_value_to_class_id(self.model.config, value)
        if label is None:
            if classifier is not None:
                raise ValueError("A classifier needs a label to guide towards.")
            return None
        config = (classifier or self.model).config
        if not config.num_classes:
            raise ValueError(f"label={label!r} was given, but this model has no classes.")
        if config.value_knots is not None:
            raise ValueError(f"This model is conditioned on {config.value_name!r}: give value, not label={label!r}.")
        class_names = config.class_names or [str(class_id) for class_id in range(config.num_classes)]
        if str(label) not in class_names:
            validate_choice("label", str(label), class_names)
        return class_names.index(str(label))

    def _get_suppressed_token_ids(self, is_continuation: bool) -> list[int]:
        """A masked span cannot hold special tokens, unless it may end a record. No output holds the unknown token."""
        token_ids = self.detokenizer.special_token_ids
        if is_continuation or self.model.config.records:
            token_ids = set(convert_to_list(get_unknown_token_id(self.tokenizer)))
        return [token_id for token_id in token_ids if token_id < self.model.config.vocab_size]

    def _forward(
        self,
        sequences: list[PreparedPrompt],
        indices: list[int],
        keys: Tensor,
        config: DiffusionGenerationConfig,
        options: Mapping[str, Any],
    ) -> Iterator[list[IndexedResult]]:
        """Start continuous batching over `sequences[indices]`, which are all continuations or all not."""
        prompts = [sequences[index] for index in indices]
        trajectories = [
            Trajectory(self.tokenizer, detokenizer=self.detokenizer) if options.get("return_trajectory") else None
            for _ in prompts
        ]
        suppressed_ids = self._get_suppressed_token_ids(prompts[0].encoded.is_continuation)
        suppressed_ids += [] if config.suppress_tokens is None else list(config.suppress_tokens)
        token_budget = _CPU_BATCH_TOKENS if self.model.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        return_full_text = options.get("return_full_text", True)
        requests = [
            replace(
                build_request(prompt, trajectory),
                token_contexts=self._prompt_processor.get_token_contexts(prompt.encoded),
                decode_fn=partial(self._decode_text, prompt, config, return_full_text),
            )
            for prompt, trajectory in zip(prompts, trajectories, strict=True)
        ]
        completed_batches = self.model.iter_generate_batch(
            requests,
            max_batch_size=options.get("batch_size", MAX_BATCH_SIZE),
            max_batch_tokens=None if "batch_size" in options else token_budget,
            generator=PerSequenceRNG(keys),
            tokenizer=self.tokenizer,
            generation_config=config.overridden(num_return_sequences=1, suppress_tokens=suppressed_ids),
            **{name: options.get(name) for name in _FORWARDED_OPTIONS},
        )

        def build_result(request_index: int, output_ids: Tensor) -> IndexedResult:
            prompt_index, sample_index = divmod(indices[request_index], config.num_return_sequences or 1)
            result = self.postprocess(prompts[request_index], output_ids, config, return_full_text)
            if trajectories[request_index] is not None:
                result["trajectory"] = trajectories[request_index]
            return IndexedResult(prompt_index, sample_index, result)

        return ([build_result(*output) for output in outputs] for outputs in completed_batches)

    def _decode_text(
        self, prompt: PreparedPrompt, config: DiffusionGenerationConfig, return_full_text: bool, token_ids: list[int]
    ) -> str:
        """Return the text that `reward_fn` scores: the result's `generated_text`, or for a chat the reply."""
        return_full_text &= isinstance(prompt.encoded.prompt, str)
        return self._prompt_processor.decode_result(prompt.encoded, token_ids, config, return_full_text)[
            "generated_text"
        ]

    def postprocess(
        self, prompt: PreparedPrompt, output_ids: Tensor, config: DiffusionGenerationConfig, return_full_text: bool
    ) -> dict[str, Any]:
        """Decode one generated sequence `[length]` to the pipeline's result."""
        return self._prompt_processor.decode_result(prompt.encoded, output_ids.tolist(), config, return_full_text)


def register_task() -> None:
    """Register the pipeline under the name `TASK`."""
    default = {"model": (DEFAULT_MODEL, "main")}
    PIPELINE_REGISTRY.register_pipeline(TASK, DiscreteDiffusionPipeline, DiffusionModelLoader, default, "text")
    # With this attribute, `save_pretrained` writes `custom_pipelines`, and loading then requires trust_remote_code.
    del DiscreteDiffusionPipeline._registered_impl
