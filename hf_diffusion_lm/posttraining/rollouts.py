"""Rollouts: from a dataset's rows to sampled completions, and to the sequences whose log-probability is trained."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.arguments import ReadingArguments
from ..data.chats import Chat
from ..data.collator import SequenceTemplate
from ..data.columns import RowParser
from ..data.encoding import get_unknown_token_id
from ..diffusion.rng import PerSequenceRNG
from ..generation.requests import GenerationRequest
from ..models.modeling import IGNORE_INDEX, DiffusionLM
from ..pipelines.prompts import EncodedPrompt, PromptProcessor
from .configuration import DiffusionGRPOConfig


@dataclass
class PromptRow:
    """A dataset's row: its encoded prompt, and all of its columns for the reward functions."""

    encoded: EncodedPrompt
    columns: Mapping[str, Any]


@dataclass
class Rollout:
    """One completion. `input_ids` and `labels` are the whole sequence, as the model is trained on it."""

    completion: str | Chat
    completion_ids: list[int]
    input_ids: list[int]
    labels: list[int]


class RolloutGenerator:
    """Encodes prompts, and samples completions with `generate_batch`.

    Args:
        model (`DiffusionLM`): The policy.
        tokenizer (`PreTrainedTokenizerBase`): Its tokenizer.
        args (`DiffusionGRPOConfig`): The sampling options.
    """

    def __init__(self, model: DiffusionLM, tokenizer: PreTrainedTokenizerBase, args: DiffusionGRPOConfig) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.processor = PromptProcessor(model.config, tokenizer)
        self.is_left_to_right = args.likelihood == "left_to_right"
        options: dict[str, Any] = {"temperature": args.temperature, "max_new_tokens": args.max_completion_length}
        options |= args.generation_kwargs or {}  # type: ignore[arg-type]
        self.is_length_explicit = options["max_new_tokens"] is not None
        saved_config = model.generation_config
        if self.is_left_to_right:
            self._validate_left_to_right(options)
            saved_config = type(saved_config)(eos_token_id=saved_config.eos_token_id)
            options["block_length"] = 1
        elif get_unknown_token_id(tokenizer) is not None:
            suppressed_ids = options.get("suppress_tokens", saved_config.suppress_tokens) or ()
            options["suppress_tokens"] = [*suppressed_ids, get_unknown_token_id(tokenizer)]
        self.generation_config = saved_config.overridden(**options | {"num_return_sequences": 1})

    def _validate_left_to_right(self, options: Mapping[str, Any]) -> None:
        config = self.model.config
        conflicts = {
            f"process={config.process!r}": not self.model.process.is_absorbing,
            "time_conditioning": config.time_conditioning,
            "num_train_timesteps": config.num_train_timesteps is not None,
            "length_buckets": config.length_buckets is not None,
            f"temperature={options['temperature']}": options["temperature"] != 1,
            "generation_kwargs": bool(options.keys() - {"temperature", "max_new_tokens"}),
        }
        for name, is_present in conflicts.items():
            if is_present:
                raise ValueError(f"likelihood='left_to_right' is not exact with {name}. Use likelihood='elbo'.")

    def encode_rows(self, dataset: Iterable[Mapping[str, Any] | str]) -> list[PromptRow]:
        """Encode every row's prompt: a text, a chat, or an empty text for unconditional generation."""
        parser = RowParser(ReadingArguments(), prompts_only=True)
        rows = []
        for index, row in enumerate(dataset):
            columns = row if isinstance(row, Mapping) else {"prompt": row}
            try:
                examples = parser.parse(columns)
                encoded = self.processor.encode_prompt(
                    examples[0].prompt if examples else "",
                    self.generation_config,
                    is_length_explicit=self.is_length_explicit,
                    tools=examples[0].tools if examples else None,
                )
                if not encoded.spans:
                    raise ValueError("there are no tokens to generate.")
            except ValueError as error:
                raise ValueError(f"Row {index} of the dataset: {error}") from None
            rows.append(PromptRow(encoded, columns))
        if not rows:
            raise ValueError("The dataset has no rows.")
        return rows

    def generate_rollouts(self, rows: Sequence[PromptRow], rng_keys: Tensor, batch_size: int) -> list[Rollout]:
        """Sample one completion for each of `rows`, from the random stream of the corresponding key."""
        inputs = [row.encoded.inputs for row in rows]
        outputs = self.model.generate_batch(
            [GenerationRequest(item.input_ids[0], editable_mask=item.editable_mask[0]) for item in inputs],
            max_batch_size=batch_size,
            generator=PerSequenceRNG(rng_keys),
            generation_config=self.generation_config,
            tokenizer=self.tokenizer,
        )
        return [self._build_rollout(row.encoded, output.tolist()) for row, output in zip(rows, outputs, strict=True)]

    def _build_rollout(self, encoded: EncodedPrompt, output_ids: list[int]) -> Rollout:
        config = self.model.config
        text = self.processor.decode_result(encoded, output_ids, self.generation_config, False)["generated_text"]
        input_ids = list(encoded.input_ids)
        labels = [IGNORE_INDEX] * len(input_ids)
        completion_ids = []
        for span in encoded.spans:
            token_ids = output_ids[span.start : span.end]
            end = span.start + len(token_ids)
            input_ids[span.start : end] = token_ids
            labels[span.start : end] = token_ids
            completion_ids += token_ids

        # Generation stopped at `end`, and never reached the rest of the last span.
        remainder = slice(end, span.end)
        remainder_length = span.end - end
        if self.is_left_to_right:
            input_ids[remainder] = [config.mask_token_id] * remainder_length
        elif config.records and completion_ids[-1:] == [config.eos_token_id]:
            padding_length = self._get_padding_length(span.start, end, remainder_length)
            padding_id = (
                config.eos_token_id if config.record_padding_token_id is None else config.record_padding_token_id
            )
            input_ids[remainder] = [padding_id] * padding_length
            labels[remainder] = [padding_id] * padding_length
            if padding_length < remainder_length:  # the prompt's own EOS padding is beyond the bucket too
                suffix_ids = config.suffix_token_ids or []
                input_ids[end + padding_length :] = suffix_ids
                labels[end + padding_length :] = [IGNORE_INDEX] * len(suffix_ids)
        else:
            del input_ids[remainder], labels[remainder]
        completion = text if isinstance(encoded.prompt, str) else [{"role": "assistant", "content": text}]
        return Rollout(completion, completion_ids, input_ids, labels)

    def _get_padding_length(self, start: int, end: int, max_length: int) -> int:
        """Return the number of EOS tokens after a record that spans the positions `start:end`, as in training."""
        template = SequenceTemplate.from_config(self.model.config)
        if template.length_buckets is None:
            return max_length
        width, _ = template.length_buckets.find_width(start - len(template.prefix), end - start)
        return min(max(width - (end - start), 0), max_length)
