"""The samples that are printed during and after training."""

import time
from collections.abc import Iterator, Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import distributed
from ..data.examples import Example
from ..pipelines.pipeline import DiscreteDiffusionPipeline

# Printed samples are only a preview, so they must not delay a run by minutes.
PREVIEW_TIMEOUT_SECONDS = 20
_MAX_NEW_TOKENS = 128
_MAX_STEPS = 128


class _SamplingTimeout(Exception):
    pass


def iter_samples(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Sequence[Example],
    count: int,
    *,
    timeout: float | None = None,
    is_sharded: bool = False,
) -> Iterator[str]:
    """Generate seeded samples one at a time. Each is the completion alone, after its label in brackets if it has one.

    Args:
        model (`DiffusionLM`): The model.
        tokenizer (`PreTrainedTokenizerBase`): Its tokenizer.
        examples (`Sequence[Example]`): The source of prompts and labels. If it is empty, samples are unconditional.
        count (`int`): The number of samples.
        timeout (`float`, *optional*): The total time in seconds, after which the remaining samples are skipped.
        is_sharded (`bool`): Whether all ranks run this call together, and must stop at the same step.
    """
    config = model.config
    length = config.sequence_length
    has_fixed_steps = config.num_train_timesteps or config.block_size
    device = None if hasattr(model, "hf_device_map") else model.device
    pipeline = DiscreteDiffusionPipeline(model, tokenizer, device=device)
    deadline = time.monotonic() + (timeout or 0)

    def check_timeout(_: object) -> None:
        is_expired = torch.tensor(int(time.monotonic() > deadline))
        if distributed.all_reduce_sum(is_expired) if is_sharded else is_expired:
            raise _SamplingTimeout

    def get_condition(label: str | None) -> dict[str, object]:
        if label is None or config.value_knots is None:
            return {"label": label}
        # A validation value may lie outside the training range.
        return {"value": min(max(float(label), config.value_knots[0]), config.value_knots[-1])}

    def generate_text(example: Example, seed: int) -> str:
        (output,) = pipeline(
            [example.prompt],
            **get_condition(example.label),
            seed=seed,
            infill=False,
            return_full_text=False,
            max_new_tokens=None if config.records or length <= _MAX_NEW_TOKENS else _MAX_NEW_TOKENS,
            num_inference_steps=None if has_fixed_steps else min(length, _MAX_STEPS),
            callback=None if timeout is None else check_timeout,
        )
        return (f"[{example.label}] " if example.label else "") + output[0]["generated_text"]

    try:
        for index in range(count):
            example = examples[index * len(examples) // count] if examples else Example("")
            try:
                yield generate_text(example, index)
            except ValueError:  # a validation prompt can exceed the context, or hold unknown tokens
                yield generate_text(Example("", label=example.label), index)
    except _SamplingTimeout:
        return
