"""A pipeline call's prompts as seeded generation requests, and their results from all ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import Dataset

from .. import distributed
from ..diffusion.rng import GeneratorLike, create_rng
from ..generation.inputs import SeededRNGFactory
from ..generation.requests import GenerationRequest
from ..validation import (
    MAX_SEQUENCES,
    broadcast_to_batch,
)
from .prompts import EncodedPrompt, stack_inputs
from .visualization.trajectory import Trajectory

_GATHER_INTERVAL = 16  # results per rank


class IndexedResult(NamedTuple):
    """One sample: the index of its prompt, its index among that prompt's samples, and the pipeline's result."""

    prompt_index: int
    sample_index: int
    result: dict[str, Any]


@dataclass
class PreparedPrompt:
    """An encoded prompt with its conditioning inputs."""

    encoded: EncodedPrompt
    class_id: int | None
    allowed_tokens: Mapping[int, Sequence[int]] | None


def is_list_of_mappings(value: object) -> bool:
    """Distinguish a chat or a list of tools from a list with one value per prompt."""
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def collect_prompts(inputs: object, labels: object) -> tuple[list[Any], bool]:
    """Return the prompts as a list, and whether `inputs` is a batch of them."""
    if inputs is None and isinstance(labels, list | tuple):
        return [""] * len(labels), True
    if inputs is None or isinstance(inputs, str):
        return [inputs or ""], False
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable | Dataset):
        raise ValueError(f"The prompt must be a text, a chat or a list of them, got {type(inputs).__name__}.")
    if not isinstance(inputs, Iterable):  # a map-style dataset, such as `KeyDataset`
        inputs = map(inputs.__getitem__, range(len(cast(Sized, inputs))))
    prompts = list(islice(inputs, MAX_SEQUENCES + 1))
    return ([prompts], False) if is_list_of_mappings(prompts) else (prompts, True)


def build_request(prompt: PreparedPrompt, trajectory: Trajectory | None) -> GenerationRequest:
    inputs = prompt.encoded.inputs
    negative_prompt = prompt.encoded.negative_prompt
    return GenerationRequest(
        inputs.input_ids[0],
        editable_mask=inputs.editable_mask[0],
        class_label=prompt.class_id,
        negative_prompt_ids=None if negative_prompt is None else negative_prompt.inputs.input_ids[0],
        negative_prompt_editable_mask=None if negative_prompt is None else negative_prompt.inputs.editable_mask[0],
        allowed_tokens=prompt.allowed_tokens,
        callback=trajectory,
    )


def create_keys(
    prompts: list[PreparedPrompt], num_samples: int, seed: int | Sequence[int] | None, generator: GeneratorLike
) -> Tensor:
    """Return an RNG key per sequence. Keys are fixed before grouping and sharding, so that neither affects a sample."""
    if seed is None or not prompts:
        return create_rng(generator, len(prompts) * num_samples).keys
    factory = SeededRNGFactory()
    seeds = broadcast_to_batch("seed", seed, len(prompts))
    indices_by_length: dict[int, list[int]] = {}
    for index, prompt in enumerate(prompts):
        indices_by_length.setdefault(len(prompt.encoded.input_ids), []).append(index)
    keys = torch.empty(len(prompts), num_samples, dtype=torch.long)
    for indices in indices_by_length.values():
        inputs = stack_inputs([prompts[index].encoded for index in indices])
        group_seed = [seeds[index] for index in indices] if isinstance(seed, Sequence) else seed
        class_labels = [prompts[index].class_id for index in indices]
        keys[indices] = factory.create_keys(group_seed, inputs, num_samples, class_labels).view(-1, num_samples)
    return keys.flatten()


def gather_results(local_batches: Iterator[list[IndexedResult]]) -> Iterator[list[IndexedResult]]:
    """Yield the results of all ranks. Gathering after each sequence would make every rank wait for the slowest."""
    local_results = chain.from_iterable(local_batches)
    while True:
        shards = distributed.all_gather_object(list(islice(local_results, _GATHER_INTERVAL)))
        if not any(shards):
            return
        yield list(chain.from_iterable(shards))
