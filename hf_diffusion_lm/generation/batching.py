"""Continuous batching: requests are validated, grouped by length and fed through the slots of a `GenerationLoop`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..devices import to_device
from ..diffusion.rng import PerSequenceRNG, create_rng
from ..validation import MAX_BATCH_TOKENS, broadcast_to_batch, convert_to_tensor, validate_integer
from .arguments import GenerationArguments, PromptBatch
from .cache_policy import ExactCachePolicy, group_by_length
from .inputs import GenerationInputs, SeededRNGFactory, TensorLike, prepare_inputs
from .loop import GenerationLoop
from .outputs import GenerationStep
from .requests import Callback, GenerationRequest
from .reward_steering import RewardSteeringLoop, create_loop
from .spans import sample_span_choices, validate_span_options
from .widths import apply_sampled_widths

if TYPE_CHECKING:
    from ..models.modeling import DiffusionLM


@dataclass(frozen=True)
class _PreparedSequence:
    """One sequence to generate, with inputs of batch size 1."""

    output_index: int
    request_index: int
    request: GenerationRequest
    inputs: GenerationInputs
    negative_inputs: GenerationInputs | None
    stop_strings: Sequence[str]
    rng_key: int = 0

    @property
    def length(self) -> int:
        return self.inputs.input_ids.shape[1]

    @cached_property
    def editable_count(self) -> int:
        return int(self.inputs.editable_mask.sum())


@contextmanager
def _name_request_in_errors(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Request {index}: {error}") from None


def _add_batch_dimension(name: str, values: TensorLike | None) -> Tensor | None:
    if values is None:
        return None
    tensor = convert_to_tensor(name, values)
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {list(tensor.shape)}.")
    return tensor[None]


def stack_inputs(inputs: Sequence[GenerationInputs], padding_id: int = 0) -> GenerationInputs:
    """Join batches of size 1 into one right-padded batch."""
    return GenerationInputs(
        pad_sequence([item.input_ids[0] for item in inputs], batch_first=True, padding_value=padding_id),
        pad_sequence([item.attention_mask[0] for item in inputs], batch_first=True),
        pad_sequence([item.editable_mask[0] for item in inputs], batch_first=True),
        inputs[0].is_edit,
    )


class BatchScheduler:
    """Plans one `generate_batch` call. The constructor validates every request, and runs the model only to
    choose the lengths of spans.

    Args:
        model (`DiffusionLM`): The model.
        arguments (`GenerationArguments`): The arguments that all requests share.
        requests (`Sequence[GenerationRequest]`): The requests.
        max_batch_size (`int`): The maximum number of slots.
        max_batch_tokens (`int`, *optional*): The maximum of the number of slots times the length that they attend to.
    """

    def __init__(
        self,
        model: "DiffusionLM",
        arguments: GenerationArguments,
        requests: Sequence[GenerationRequest],
        max_batch_size: int,
        max_batch_tokens: int | None,
    ) -> None:
        self.model = model
        self.arguments = arguments
        self.max_batch_size = max_batch_size
        self.max_batch_tokens = max_batch_tokens or MAX_BATCH_TOKENS
        self._rng_counter = arguments.generator.counter if isinstance(arguments.generator, PerSequenceRNG) else 0
        self._arguments_by_options: dict[str, GenerationArguments] = {}
        sequences = self._prepare_sequences(requests)
        self._groups = [
            (group, self._build_loop_or_name_request(group)) for group in self._split_into_groups(sequences)
        ]
        if requests:
            arguments.validate_guidance(model, [loop.prompts for _, loop in self._groups])

    def _prepare_sequences(self, requests: Sequence[GenerationRequest]) -> list[_PreparedSequence]:
        seed = self.arguments.seed
        num_copies = self.arguments.generation_config.num_return_sequences or 1
        seeds = broadcast_to_batch("seed", seed, len(requests))
        keys = []
        if seed is None:
            keys = create_rng(self.arguments.generator, len(requests) * num_copies).keys.tolist()
        if seed is None and len(keys) != len(requests) * num_copies:
            raise ValueError(f"generator has {len(keys)} keys for {len(requests) * num_copies} sequences.")
        key_factory = SeededRNGFactory()
        batched_inputs = self._prepare_in_batches(requests)
        sequences: list[_PreparedSequence] = []
        for index, request in enumerate(requests):
            with _name_request_in_errors(index):
                prepared = self._prepare_request(index, request, batched_inputs.get(index))
                if seed is not None:
                    request_seed = [seeds[index]] if isinstance(seed, Sequence) else seeds[index]
                    labels = [request.class_label]
                    keys += key_factory.create_keys(request_seed, prepared.inputs, num_copies, labels).tolist()
                copies = [
                    replace(prepared, output_index=output_index, rng_key=keys[output_index])
                    for output_index in range(index * num_copies, (index + 1) * num_copies)
                ]
                if request.min_span_lengths is not None:
                    copies = self._choose_span_lengths(copies, request.min_span_lengths)
                # Under reward steering, each particle samples its own width.
                has_widths = self.model.config.length_buckets is not None and self.arguments.reward_fn is None
                sequences += map(self._shorten, copies) if has_widths else copies
        return sequences

    def _choose_span_lengths(
        self, copies: list[_PreparedSequence], min_span_lengths: int | Sequence[int]
    ) -> list[_PreparedSequence]:
        request = copies[0].request
        validate_span_options(
            max_new_tokens=request.max_new_tokens or None,
            negative_prompt_ids=request.negative_prompt_ids,
            allowed_tokens=request.allowed_tokens,
            strength=self.arguments.strength,
        )
        keys = torch.tensor([item.rng_key for item in copies])
        choices = sample_span_choices(
            self.model, self.arguments, copies[0].inputs, min_span_lengths, request.class_label, keys
        )
        return [
            replace(item, inputs=choice.inputs, request=replace(request, allowed_tokens=choice.allowed_tokens))
            for item, choice in zip(copies, choices, strict=True)
        ]

    def _shorten(self, sequence: _PreparedSequence) -> _PreparedSequence:
        """Remove the positions beyond the sequence's sampled width, before sequences are grouped by length."""
        inputs, negative_inputs = (
            item and item.to_right_padded(int(item.attention_mask.sum()))
            for item in apply_sampled_widths(
                self.model.config,
                self.arguments.generation_config,
                sequence.inputs,
                sequence.negative_inputs,
                [sequence.request.allowed_tokens],
                torch.tensor([sequence.rng_key]),
                automaton=self.arguments.automaton,
                token_contexts=[sequence.request.token_contexts],
            )
        )
        assert inputs is not None
        return replace(sequence, inputs=inputs, negative_inputs=negative_inputs)

    def _get_arguments(self, request: GenerationRequest) -> GenerationArguments:
        options = {"max_new_tokens": request.max_new_tokens, "stop_strings": request.stop_strings}
        has_negative_prompt = request.negative_prompt_ids is not None
        key = repr((options, has_negative_prompt))
        if key not in self._arguments_by_options:
            self._arguments_by_options[key] = self.arguments.with_options(has_negative_prompt, **options)
        return self._arguments_by_options[key]

    def _prepare_inputs(
        self, requests: Sequence[GenerationRequest]
    ) -> tuple[GenerationInputs, GenerationInputs | None]:
        """Prepare `requests`, which have equal options and shapes, as one batch."""

        def stack_field(name: str) -> Tensor | None:
            rows = [_add_batch_dimension(name, getattr(request, name)) for request in requests]
            return None if rows[0] is None else torch.cat(cast(list[Tensor], rows))

        arguments = self._get_arguments(requests[0])
        return prepare_inputs(
            self.model.config,
            arguments.generation_config,
            (stack_field("input_ids"), None, stack_field("editable_mask")),
            (stack_field("negative_prompt_ids"), None, stack_field("negative_prompt_editable_mask")),
            arguments.is_length_requested,
            is_edit=arguments.strength is not None,
            num_copies=1,
        )

    def _prepare_in_batches(self, requests: Sequence[GenerationRequest]) -> dict[int, GenerationInputs]:
        """Return inputs by request index, for the requests that can share the cost of `prepare_inputs`."""
        groups: dict[object, list[int]] = {}
        for index, request in enumerate(requests):
            tensors = (request.input_ids, request.editable_mask)
            has_negative = request.negative_prompt_ids is not None or request.negative_prompt_editable_mask is not None
            if not has_negative and all(isinstance(tensor, Tensor) for tensor in tensors):
                layout = [(tensor.shape, tensor.dtype, tensor.device) for tensor in cast(Sequence[Tensor], tensors)]
                groups.setdefault((*layout, repr((request.max_new_tokens, request.stop_strings))), []).append(index)
        inputs_by_index: dict[int, GenerationInputs] = {}
        for indices in groups.values():
            with suppress(ValueError):  # `_prepare_request` raises it again, for the request that causes it
                inputs, _ = self._prepare_inputs([requests[index] for index in indices])
                if inputs.attention_mask.all():  # otherwise the batch may have added padding
                    inputs_by_index |= {index: inputs.select(slice(row, row + 1)) for row, index in enumerate(indices)}
        return inputs_by_index

    def _prepare_request(
        self, index: int, request: GenerationRequest, inputs: GenerationInputs | None
    ) -> _PreparedSequence:
        arguments = self._get_arguments(request)
        if request.class_label is not None:
            validate_integer("class_label", request.class_label, 0)
        elif arguments.classifier is not None:
            raise ValueError("A classifier needs a label to guide towards.")
        negative_inputs = None
        if inputs is None:
            inputs, negative_inputs = self._prepare_inputs([request])
        return _PreparedSequence(
            output_index=index,
            request_index=index,
            request=request,
            inputs=inputs,
            negative_inputs=negative_inputs,
            stop_strings=arguments.generation_config.stops,
        )

    def _split_into_groups(self, sequences: list[_PreparedSequence]) -> Iterator[list[_PreparedSequence]]:
        """Yield the groups that share a loop. Within each, the sequences with the most work come first."""
        # With an exact cache, the cost of a step hardly grows with the generated length, so only prompts must be alike.
        is_cached = issubclass(self.arguments.policy_class, ExactCachePolicy)
        for has_negative in (False, True):
            members = [item for item in sequences if (item.negative_inputs is not None) == has_negative]
            lengths = [item.length - item.editable_count * is_cached for item in members]
            for indices in group_by_length(lengths):
                group = [members[index] for index in indices]
                group.sort(key=lambda item: item.editable_count if is_cached else item.length, reverse=True)
                max_group_size = MAX_BATCH_TOKENS // max(1, *(item.length for item in group))
                for start in range(0, len(group), max_group_size):
                    yield group[start : start + max_group_size]

    def _build_loop_or_name_request(self, group: list[_PreparedSequence]) -> GenerationLoop | RewardSteeringLoop:
        try:
            return self._build_loop(group)
        except ValueError:
            for sequence in sorted(group, key=lambda item: item.request_index):
                with _name_request_in_errors(sequence.request_index):
                    self._build_loop([sequence])
            raise

    def _build_loop(self, group: list[_PreparedSequence]) -> GenerationLoop | RewardSteeringLoop:
        config = self.model.config
        labels = [item.request.class_label for item in group]
        class_labels = None
        if any(label is not None for label in labels):
            class_labels = torch.tensor([config.num_classes or 0 if label is None else label for label in labels])
        negatives = [item.negative_inputs for item in group if item.negative_inputs is not None]
        rng = PerSequenceRNG(torch.tensor([item.rng_key for item in group]))
        rng.counter = self._rng_counter
        prompts = PromptBatch(
            inputs=stack_inputs([item.inputs for item in group]),
            negative_inputs=stack_inputs(negatives) if negatives else None,
            class_labels=class_labels,
            allowed_tokens=[item.request.allowed_tokens for item in group],
            stop_strings=[item.stop_strings for item in group],
            rng=rng,
            token_contexts=[item.request.token_contexts for item in group],
            decode_fns=[item.request.decode_fn for item in group],
        )
        attended_length = min(max(prompts.inputs.input_ids.shape[1], 1), config.max_position_embeddings)
        num_slots = max(min(self.max_batch_size, self.max_batch_tokens // attended_length), 1)
        return create_loop(self.model, self.arguments, prompts, num_slots)

    def run(self, callbacks: Sequence[Callback]) -> Iterator[list[tuple[int, Tensor]]]:
        """Generate, and yield the output index and the tokens of the sequences that finish together."""
        while self._groups:
            group, loop = self._groups.pop(0)
            has_callbacks = bool(callbacks) or any(item.request.callback is not None for item in group)
            first_steps: dict[int, int] = {}
            for finished_indices in loop.run(checks_every_step=has_callbacks):
                if has_callbacks:
                    indices = torch.cat([loop.get_running_indices(), finished_indices])
                    self._call_callbacks(group, loop.get_snapshot(indices), indices.tolist(), callbacks, first_steps)
                if len(finished_indices):
                    yield self._collect_results(group, loop, finished_indices)

    def _call_callbacks(
        self,
        group: list[_PreparedSequence],
        snapshot: GenerationStep,
        indices: list[int],
        callbacks: Sequence[Callback],
        first_steps: dict[int, int],
    ) -> None:
        snapshot.sequence_indices = torch.tensor([group[index].output_index for index in indices])
        for callback in callbacks:
            callback(snapshot)
        for row, index in enumerate(indices):
            request_callback = group[index].request.callback
            if request_callback is not None:
                part = slice(row, row + 1), slice(group[index].length)
                request_callback(
                    GenerationStep(
                        step=snapshot.step - first_steps.setdefault(index, snapshot.step),
                        ids=snapshot.ids[part],
                        timesteps=snapshot.timesteps[row : row + 1],
                        editable=snapshot.editable[part],
                        unsettled=snapshot.unsettled[part],
                        visible=snapshot.visible[part],
                        sequence_indices=snapshot.sequence_indices[row : row + 1],
                    )
                )

    def _collect_results(
        self, group: list[_PreparedSequence], loop: GenerationLoop | RewardSteeringLoop, indices: Tensor
    ) -> list[tuple[int, Tensor]]:
        input_ids, dropped_mask = loop.get_sequences(indices)
        kept_counts = (dropped_mask.cumsum(1) == 0).sum(1).tolist()
        device = self.model.device
        results = []
        for index, ids, kept_count in zip(indices.tolist(), input_ids, kept_counts, strict=True):
            length = min(kept_count, group[index].length)
            results.append((group[index].output_index, to_device(ids[:length].clone(), device)))
        return results
