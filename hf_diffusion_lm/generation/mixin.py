"""`DiffusionGenerationMixin`: the generation methods of `DiffusionLM`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from ..devices import to_cpu, use_cpu_default_device
from ..diffusion.rng import GeneratorLike, PerSequenceRNG, create_rng
from ..models.classifier import DiffusionClassifier
from ..models.eval_mode import eval_mode
from ..serialization import HUB_OPTIONS
from ..validation import MAX_BATCH_SIZE, MAX_SEQUENCES, broadcast_to_batch, convert_to_tensor, validate_integer
from .arguments import GenerationArguments, PromptBatch, RewardFn
from .batching import BatchScheduler, stack_inputs
from .configuration import DiffusionGenerationConfig
from .constraints import LogitsProcessorFn
from .inputs import AllowedTokens, Seed, SeededRNGFactory, TensorLike, get_trailing_mask, prepare_inputs
from .loop import GenerationLoop
from .outputs import DiffusionGenerationOutput, StreamerCallback
from .prediction import LazyPrediction, TrackedKVCache
from .requests import Callback, GenerationRequest, convert_to_requests
from .reward_steering import RewardSteeringLoop, create_loop
from .spans import sample_span_choices, validate_span_options
from .stopping_criteria import StoppingCriterion
from .widths import apply_sampled_widths_to_batch

if TYPE_CHECKING:
    from ..models.modeling import DiffusionLM


class DiffusionGenerationMixin:
    """Adds `generate`, `generate_batch` and `predict` to a diffusion language model."""

    def generate(
        self,
        input_ids: TensorLike | None = None,
        attention_mask: TensorLike | None = None,
        editable_mask: TensorLike | None = None,
        max_new_tokens: int | None = None,
        *,
        class_labels: TensorLike | int | None = None,
        strength: float | None = None,
        negative_prompt_ids: TensorLike | None = None,
        negative_prompt_attention_mask: TensorLike | None = None,
        negative_prompt_editable_mask: TensorLike | None = None,
        classifier: DiffusionClassifier | None = None,
        allowed_tokens: AllowedTokens | Sequence[AllowedTokens | None] | None = None,
        min_span_lengths: int | Sequence[int] | None = None,
        reward_fn: RewardFn | None = None,
        logits_processor: LogitsProcessorFn | Sequence[LogitsProcessorFn] | None = None,
        stopping_criteria: StoppingCriterion | Sequence[StoppingCriterion] | None = None,
        callback: Callback | None = None,
        streamer: BaseStreamer | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        seed: Seed = None,
        generator: GeneratorLike = None,
        generation_config: DiffusionGenerationConfig | None = None,
        return_dict_in_generate: bool = False,
        token_type_ids: Tensor | None = None,
        **options: Any,
    ) -> Tensor | DiffusionGenerationOutput:
        """Generate from nothing, continue prompts, fill masked spans or edit text.

        Args:
            input_ids (`Tensor` of shape `[batch_size, length]`, *optional*): The prompts. Mask tokens in them are
                filled. The default is the model's `prefix_token_ids`, once for each of `class_labels`.
            attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): 0 at padding, on either side.
            editable_mask (`Tensor` of shape `[batch_size, length]`, *optional*): Further positions to fill.
            max_new_tokens (`int`, *optional*): The number of tokens to append. The default is all that fit, or 0 for a
                prompt with positions to fill.
            class_labels (`Tensor` of shape `[batch_size]` or `int`, *optional*): Classes of the model or `classifier`.
            strength (`float`, *optional*): Edits `input_ids`, by noising them for this fraction of the steps.
            negative_prompt_ids (`Tensor` of shape `[1 or batch_size, n]`, *optional*): The contrast for
                `guidance_scale`, with as many positions to fill as the prompt.
            negative_prompt_attention_mask (`Tensor`, *optional*): Its attention mask.
            negative_prompt_editable_mask (`Tensor`, *optional*): Its editable mask.
            classifier (`DiffusionClassifier`, *optional*): Guides towards `class_labels`.
            allowed_tokens (`Mapping[int, Sequence[int]]`, *optional*): The ids that each generated position, counted
                from 0, may take. One mapping, or one per prompt.
            min_span_lengths (`int` or `Sequence[int]`, *optional*): For each run of positions to fill, the fewest that
                the model may choose to keep. The result is then right-padded to its longest sequence.
            reward_fn (`Callable`, *optional*): Maps a list of texts, each with its prompt, to a number for each.
                Samples are steered towards high rewards with `num_particles` particles each.
            logits_processor (`LogitsProcessorList`, *optional*): Called with the tokens before each position.
            stopping_criteria (`StoppingCriteriaList`, *optional*): Called with one unpadded sequence at a time, up to
                each token that can no longer change. The result is then cut to its longest sequence.
            callback (`Callable`, *optional*): Receives a `GenerationStep` before the first step and after each.
            streamer (`BaseStreamer`, *optional*): Receives the tokens of a single sequence as they become final.
            tokenizer (`PreTrainedTokenizerBase`, *optional*): Decodes for `stop_strings`. Default: the model's.
            seed (`int` or `Sequence[int]`, *optional*): Makes each prompt's output independent of its batch.
            generator (`torch.Generator` or a list of them, *optional*): In place of `seed`.
            generation_config (`DiffusionGenerationConfig`, *optional*): Replaces the model's defaults.
            return_dict_in_generate (`bool`): Whether to return a `DiffusionGenerationOutput`.
            token_type_ids (`Tensor`, *optional*): Ignored, so that a tokenizer's output can be passed whole.
            **options: Any of `generation.configuration.OPTIONS`, which override `generation_config`.

        Returns:
            `Tensor` of shape `[batch_size * num_return_sequences, length + max_new_tokens]`: The token ids, prompt
            first, with `pad_token_id` after each sequence's end.
        """
        model = cast("DiffusionLM", self)
        with _end_stream_on_exit(streamer), use_cpu_default_device():
            options |= {
                "max_new_tokens": max_new_tokens,
                "strength": strength,
                "classifier": classifier,
                "logits_processor": logits_processor,
                "stopping_criteria": stopping_criteria,
                "reward_fn": reward_fn,
                "seed": seed,
                "generator": generator,
            }
            has_negative_prompt = negative_prompt_ids is not None
            arguments = GenerationArguments.resolve(model, generation_config, tokenizer, has_negative_prompt, options)
            prompts = _build_prompt_batch(
                model,
                arguments,
                (input_ids, attention_mask, editable_mask),
                (negative_prompt_ids, negative_prompt_attention_mask, negative_prompt_editable_mask),
                class_labels,
                allowed_tokens,
            )
            if min_span_lengths is not None:
                validate_span_options(
                    max_new_tokens=max_new_tokens or None,
                    negative_prompt_ids=negative_prompt_ids,
                    allowed_tokens=allowed_tokens,
                    strength=strength,
                )
                prompts = _choose_span_lengths(model, arguments, prompts, min_span_lengths)
            if reward_fn is None:
                prompts = apply_sampled_widths_to_batch(model.config, arguments, prompts)
            arguments.validate_guidance(model, [prompts])
            indices = torch.arange(len(prompts.inputs))
            callbacks = _list_callbacks(callback, streamer, len(indices))
            loop = create_loop(model, arguments, prompts)
            with eval_mode(model), eval_mode(classifier or model):
                for _ in loop.run(checks_every_step=bool(callbacks)):
                    if callbacks:
                        snapshot = loop.get_snapshot(indices)
                        for step_callback in callbacks:
                            step_callback(snapshot)
            return _build_output(loop, indices, return_dict_in_generate)

    def generate_batch(
        self,
        requests: Iterable[GenerationRequest | TensorLike],
        max_new_tokens: int | Sequence[int] | None = None,
        **options: Any,
    ) -> list[Tensor]:
        """Generate for many prompts by continuous batching: a finished sequence passes its slot to the next one.

        A sequence's tokens equal those of `generate` for that prompt alone with the same seed, up to rounding.

        Args:
            requests (`Iterable`): Each is a list of token ids, a 1-D tensor or a `GenerationRequest`.
            max_new_tokens (`int` or `Sequence[int]`, *optional*): One value, or one per request.
            **options: The keyword arguments of `iter_generate_batch`, such as `max_batch_size` and `seed`.

        Returns:
            `list[Tensor]`: `num_return_sequences` 1-D tensors for each request, in input order. Each holds the prompt
            and the new tokens, up to and including its EOS token or stop string.
        """
        results = dict(
            item for items in self.iter_generate_batch(requests, max_new_tokens, **options) for item in items
        )
        return [results[index] for index in range(len(results))]

    @use_cpu_default_device()
    def iter_generate_batch(
        self,
        requests: Iterable[GenerationRequest | TensorLike],
        max_new_tokens: int | Sequence[int] | None = None,
        *,
        max_batch_size: int = 8,
        max_batch_tokens: int | None = None,
        seed: Seed = None,
        generator: GeneratorLike = None,
        class_labels: TensorLike | int | None = None,
        negative_prompt_ids: TensorLike | None = None,
        allowed_tokens: AllowedTokens | Sequence[AllowedTokens | None] | None = None,
        callback: Callback | None = None,
        streamer: BaseStreamer | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        generation_config: DiffusionGenerationConfig | None = None,
        **options: Any,
    ) -> Iterator[list[tuple[int, Tensor]]]:
        """Validate all requests, and return an iterator over the results of `generate_batch` as they finish.

        Args:
            requests (`Iterable`): Each is a list of token ids, a 1-D tensor or a `GenerationRequest`.
            max_new_tokens (`int` or `Sequence[int]`, *optional*): One value, or one per request.
            max_batch_size (`int`, defaults to 8): The maximum number of sequences in a step.
            max_batch_tokens (`int`, *optional*): Lowers that number for long sequences, to this many tokens in total.
            callback (`Callable`, *optional*): Receives a `GenerationStep` of the sequences in the slots.
            seed, generator, class_labels, negative_prompt_ids, allowed_tokens, streamer, tokenizer, generation_config,
            **options: As in `generate`, as are `strength`, `classifier`, `reward_fn`, `logits_processor` and
                `stopping_criteria`.

        Returns:
            `Iterator[list[tuple[int, Tensor]]]`: The sequences that finish together, each with its index in the list
            that `generate_batch` returns.
        """
        model = cast("DiffusionLM", self)
        with ExitStack() as stack:
            stack.enter_context(_end_stream_on_exit(streamer))
            validate_integer("max_batch_size", max_batch_size, maximum=MAX_BATCH_SIZE)
            validate_integer("max_batch_tokens", 1 if max_batch_tokens is None else max_batch_tokens)
            request_list = convert_to_requests(
                requests, max_new_tokens, class_labels, negative_prompt_ids, allowed_tokens
            )
            options |= {"seed": seed, "generator": generator}
            arguments = GenerationArguments.resolve(model, generation_config, tokenizer, False, options)
            sequence_count = len(request_list) * (arguments.generation_config.num_return_sequences or 1)
            validate_integer("The number of requests times num_return_sequences", sequence_count, 0, MAX_SEQUENCES)
            callbacks = _list_callbacks(callback, streamer, sequence_count)
            scheduler = BatchScheduler(model, arguments, request_list, max_batch_size, max_batch_tokens)
            return _iterate_in_eval_mode(model, arguments.classifier, scheduler.run(callbacks), stack.pop_all())

    def predict(
        self,
        input_ids: Tensor,
        timesteps: Tensor | float | None = None,
        attention_mask: Tensor | None = None,
        class_labels: Tensor | None = None,
        cache: TrackedKVCache | None = None,
    ) -> LazyPrediction:
        """Return lazy logits for `scheduler.step`, so that the network runs only for the positions that a step reads.

        Args:
            input_ids (`Tensor` of shape `[batch_size, length]`): The noisy tokens.
            timesteps (`Tensor` or `float`, *optional*): One time, one per sequence, or one per token.
            attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): 0 at padding.
            class_labels (`Tensor` of shape `[batch_size]`, *optional*): The classes.
            cache (`KVCache`, *optional*): From `new_cache`. The network then runs only from the first changed block.

        Returns:
            `LazyPrediction`: Maps a mask of positions to their logits.
        """
        model = cast("DiffusionLM", self)
        config = model.config
        if cache is not None and config.block_size is None:
            raise ValueError("A cache needs a model with a block_size: this one has full attention.")
        if not isinstance(cache, TrackedKVCache | None):
            raise ValueError(f"cache must come from model.new_cache(), got a {type(cache).__name__}.")
        attention_mask = to_cpu(attention_mask)
        class_labels = to_cpu(class_labels)
        max_length = None if cache is None else config.max_generation_length
        model.validate_inputs(input_ids, attention_mask, class_labels, max_length)
        noise_levels = model._compute_noise_levels(to_cpu(timesteps), input_ids)
        if noise_levels is None:
            noise_levels = config.compute_noise_levels(0.0, input_ids)
        return LazyPrediction(model, input_ids, noise_levels, attention_mask, class_labels, cache)

    def new_cache(self) -> TrackedKVCache | None:
        """Return an empty `KVCache` for `predict` or `past_key_values`. `None` if the model has no `block_size`."""
        model = cast("DiffusionLM", self)
        return TrackedKVCache() if model.config.block_size is not None and model.trunk.supports_cache else None

    def adjust_generation_fn(
        self,
        generation_config: GenerationConfig | None,
        from_auto_class: bool,
        from_pipeline: str | None,
        name_or_path: str | os.PathLike[str] | None,
        **options: Any,
    ) -> None:
        """Read generation_config.json, if there is one. `from_pretrained` calls this."""
        if generation_config is not None:
            self.generation_config = DiffusionGenerationConfig.from_dict(generation_config.to_dict())
        elif name_or_path is not None:
            hub_options = {name: options[name] for name in HUB_OPTIONS if name in options}
            if cached_file(
                name_or_path, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False, **hub_options
            ):
                self.generation_config = DiffusionGenerationConfig.from_pretrained(name_or_path, **hub_options)


@contextmanager
def _end_stream_on_exit(streamer: BaseStreamer | None) -> Iterator[None]:
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()  # also after an error, or the streamer's reader would block forever


def _list_callbacks(callback: Callback | None, streamer: BaseStreamer | None, sequence_count: int) -> list[Callback]:
    callbacks = [] if callback is None else [callback]
    return callbacks if streamer is None else [*callbacks, StreamerCallback(streamer, sequence_count)]


def _iterate_in_eval_mode(
    model: "DiffusionLM",
    classifier: DiffusionClassifier | None,
    iterator: Iterator[list[tuple[int, Tensor]]],
    cleanup: ExitStack,
) -> Iterator[list[tuple[int, Tensor]]]:
    with cleanup:
        while True:
            # The contexts close before each yield, so that they do not apply to the caller's code.
            with use_cpu_default_device(), eval_mode(model), eval_mode(classifier or model):
                results = next(iterator, None)
            if results is None:
                return
            yield results


def _build_prompt_batch(
    model: "DiffusionLM",
    arguments: GenerationArguments,
    prompt: tuple[TensorLike | None, TensorLike | None, TensorLike | None],
    negative_prompt: tuple[TensorLike | None, TensorLike | None, TensorLike | None],
    class_labels: TensorLike | int | None,
    allowed_tokens: AllowedTokens | Sequence[AllowedTokens | None] | None,
) -> PromptBatch:
    generation_config = arguments.generation_config
    num_copies = generation_config.num_return_sequences or 1
    labels = None if class_labels is None else convert_to_tensor("class_labels", class_labels).squeeze()
    if prompt[0] is None and arguments.strength is None:
        prefix_ids = torch.tensor([model.config.prefix_token_ids or []], dtype=torch.long)
        prompt = (prefix_ids.expand(1 if labels is None else labels.numel(), -1), prompt[1], prompt[2])
    inputs, negative_inputs = prepare_inputs(
        model.config,
        generation_config,
        prompt,
        negative_prompt,
        arguments.is_length_requested,
        is_edit=arguments.strength is not None,
        num_copies=num_copies,
    )
    if labels is not None:
        labels = torch.tensor(broadcast_to_batch("class_labels", labels, len(inputs)))
    if arguments.seed is None:
        rng = create_rng(arguments.generator, len(inputs) * num_copies)
    else:
        rng = PerSequenceRNG(SeededRNGFactory().create_keys(arguments.seed, inputs, num_copies, labels))
    prompt_indices = torch.arange(len(inputs)).repeat_interleave(num_copies)
    allowed_by_prompt = broadcast_to_batch("allowed_tokens", allowed_tokens, len(inputs))
    allowed_by_sequence = [allowed_by_prompt[index] for index in prompt_indices.tolist()]
    return PromptBatch(
        inputs=inputs.select(prompt_indices),
        negative_inputs=None if negative_inputs is None else negative_inputs.select(prompt_indices),
        class_labels=None if labels is None else labels[prompt_indices],
        allowed_tokens=allowed_by_sequence,
        stop_strings=[generation_config.stops] * len(prompt_indices),
        rng=rng,
    )


def _choose_span_lengths(
    model: "DiffusionLM", arguments: GenerationArguments, prompts: PromptBatch, min_span_lengths: int | Sequence[int]
) -> PromptBatch:
    generation_config = arguments.generation_config
    choices = []
    for indices in torch.arange(len(prompts.inputs)).split(generation_config.num_return_sequences or 1):
        label = None if prompts.class_labels is None else int(prompts.class_labels[indices[0]])
        inputs = prompts.inputs.select(indices[:1])
        choices += sample_span_choices(model, arguments, inputs, min_span_lengths, label, prompts.rng.keys[indices])
    inputs = stack_inputs([choice.inputs for choice in choices], _get_padding_id(model, generation_config))
    return replace(prompts, inputs=inputs, allowed_tokens=[choice.allowed_tokens for choice in choices])


def _get_padding_id(model: "DiffusionLM", generation_config: DiffusionGenerationConfig) -> int:
    candidates = [generation_config.pad_token_id, *generation_config.end_markers, model.config.mask_token_id, 0]
    return next(token_id for token_id in candidates if token_id is not None)


def _build_output(
    loop: GenerationLoop | RewardSteeringLoop, indices: Tensor, return_dict: bool
) -> Tensor | DiffusionGenerationOutput:
    generation_config = loop.arguments.generation_config
    inputs = loop.prompts.inputs
    input_ids, dropped_mask = loop.get_sequences(indices)
    input_ids = input_ids.masked_fill(dropped_mask, _get_padding_id(loop.model, generation_config))
    if loop.arguments.stopping_criteria:
        is_kept = (inputs.attention_mask & ~dropped_mask).any(0, keepdim=True)
        input_ids = input_ids[:, ~get_trailing_mask(is_kept)[0]]
    input_ids = input_ids.to(loop.model.device)
    if not return_dict:
        return input_ids
    num_forward_passes = loop.num_forward_passes
    tokens_per_forward = (inputs.editable_mask & ~dropped_mask).sum(1) / max(num_forward_passes, 1)
    return DiffusionGenerationOutput(input_ids, num_forward_passes, tokens_per_forward.to(input_ids.device))
