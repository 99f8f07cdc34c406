"""`GenerationRequest`, and the conversion of `generate_batch`'s arguments to requests."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ..validation import broadcast_to_batch
from .arguments import DecodeFn
from .automata.constraint import TokenContexts
from .inputs import AllowedTokens, TensorLike
from .outputs import GenerationStep

Callback = Callable[[GenerationStep], object]


@dataclass(frozen=True)
class GenerationRequest:
    """One prompt for `generate_batch`, with the arguments that may differ between prompts. `None` takes the call's.

    Args:
        input_ids (1-D `Tensor` or `list[int]`): The prompt. Mask tokens in it are filled.
        editable_mask (1-D `Tensor` or `list[bool]`, *optional*): Further positions to fill.
        max_new_tokens (`int`, *optional*): The number of tokens to append.
        class_label (`int`, *optional*): The class to generate.
        negative_prompt_ids (1-D `Tensor` or `list[int]`, *optional*): The contrast for classifier-free guidance.
        negative_prompt_editable_mask (1-D `Tensor` or `list[bool]`, *optional*): Its positions to fill.
        allowed_tokens (`Mapping[int, Sequence[int]]`, *optional*): The ids that each generated position may take.
        stop_strings (`str` or `list[str]`, *optional*): The strings that end this sequence.
        callback (`Callable`, *optional*): Receives a `GenerationStep` of this sequence alone, counted from step 0.
        min_span_lengths (`int` or `list[int]`, *optional*): As in `generate`.
        token_contexts (`TokenContexts`, *optional*): How the caller will decode the first token of each span, which a
            `regex` must take into account. By default the generated tokens are decoded by themselves.
        decode_fn (`Callable`, *optional*): Maps the sequence's ids to the text for `reward_fn`. It must skip ids
            outside the vocabulary, which mark positions without a token. By default the whole sequence is decoded.
    """

    input_ids: TensorLike
    editable_mask: TensorLike | None = None
    max_new_tokens: int | None = None
    class_label: int | None = None
    negative_prompt_ids: TensorLike | None = None
    negative_prompt_editable_mask: TensorLike | None = None
    allowed_tokens: AllowedTokens | None = None
    stop_strings: str | Sequence[str] | None = None
    callback: Callback | None = None
    min_span_lengths: int | Sequence[int] | None = None
    token_contexts: TokenContexts | None = None
    decode_fn: DecodeFn | None = None


def convert_to_requests(
    prompts: Iterable[GenerationRequest | TensorLike],
    max_new_tokens: int | Sequence[int] | None,
    class_labels: TensorLike | int | None,
    negative_prompt_ids: TensorLike | None,
    allowed_tokens: AllowedTokens | Sequence[AllowedTokens | None] | None,
) -> list[GenerationRequest]:
    """Return a request for each prompt. The other arguments, one value or one per prompt, fill unset fields."""
    if isinstance(prompts, str | GenerationRequest) or not isinstance(prompts, Iterable):
        raise ValueError(f"requests must be a list of prompts as token ids, got a {type(prompts).__name__}.")
    requests = [prompt if isinstance(prompt, GenerationRequest) else GenerationRequest(prompt) for prompt in prompts]
    negative_prompts: object = negative_prompt_ids
    if negative_prompt_ids is not None and len(negative_prompt_ids) == 1:
        negative_prompts = [negative_prompt_ids[0]] * len(requests)
    defaults = {
        "max_new_tokens": broadcast_to_batch("max_new_tokens", max_new_tokens, len(requests)),
        "class_label": broadcast_to_batch("class_labels", class_labels, len(requests)),
        "negative_prompt_ids": broadcast_to_batch("negative_prompt_ids", negative_prompts, len(requests)),
        "allowed_tokens": broadcast_to_batch("allowed_tokens", allowed_tokens, len(requests)),
    }
    return [
        replace(request, **{name: values[index] for name, values in defaults.items() if getattr(request, name) is None})
        for index, request in enumerate(requests)
    ]
