"""Zero-shot variant effect prediction with masked marginals (Meier et al., 2021)."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ..data.collator import SequenceTemplate
from ..data.encoding import encode, get_unknown_token_id
from ..devices import use_cpu_default_device
from ..models.eval_mode import eval_mode
from ..models.head import iter_logit_chunks
from ..models.modeling import IGNORE_INDEX, DiffusionLM
from ..validation import MAX_BATCH_SIZE, validate_integer
from .orders import validate_absorbing_model
from .sequences import resolve_tokenizer

ALPHABETS = {"protein": "ACDEFGHIKLMNPQRSTVWY", "dna": "ACGT", "rna": "ACGU"}
_SUBSTITUTION_PATTERN = re.compile(r"(\D+)(\d{1,9})(\D+)")


class _Substitution(NamedTuple):
    """The characters from `start` to `end`, counted from 0, become `mutant`."""

    start: int
    end: int
    mutant: str


def list_substitutions(sequence: str, alphabet: str = "protein") -> list[str]:
    """List every single substitution in `sequence`, for a saturation mutagenesis scan.

    Args:
        sequence (`str`): The wild-type sequence.
        alphabet (`str`, *optional*, defaults to `"protein"`): `"protein"`, `"dna"`, `"rna"`, or the residues.

    Returns:
        `list[str]`: Variants such as `"T3A"`, ordered by position.
    """
    residues = dict.fromkeys(ALPHABETS.get(alphabet.lower(), alphabet))
    return [
        f"{wild_type}{position}{mutant}"
        for position, wild_type in enumerate(sequence, 1)
        for mutant in residues
        if mutant != wild_type
    ]


@use_cpu_default_device()
def score_variants(
    model: DiffusionLM,
    sequence: str,
    variants: Iterable[str],
    *,
    batch_size: int = 16,
    tokenizer: PreTrainedTokenizerBase | None = None,
    progress: bool = False,
) -> Tensor:
    """Score variants of a sequence with one forward pass for each distinct token position.

    `score = sum_i log p(mutant_i | x with i masked) - log p(x_i | x with i masked)`, over the tokens `i` of the wild
    type `x` that the variant changes. A sequence longer than the context is read in a window centered on `i`.

    Args:
        model (`DiffusionLM`): A model with the absorbing process.
        sequence (`str`): The wild-type protein, DNA or text.
        variants (`Iterable[str]`): Substitutions such as `"T3A"`: the wild type, its character position counted from
            1, and the mutant. `":"` joins the substitutions of one variant, as in `"K2R:A4G"`. Both sides can have
            several characters, as in `"cat5dog"`, if the number of tokens stays the same.
        batch_size (`int`, *optional*, defaults to 16): The number of masked copies in a batch.
        tokenizer (`PreTrainedTokenizerBase`, *optional*): Defaults to the model's tokenizer.
        progress (`bool`, *optional*, defaults to `False`): Whether to show a progress bar.

    Returns:
        `torch.Tensor` of shape `(num_variants,)`: Scores in nats, in input order. Positive favors the mutant.
    """
    validate_absorbing_model(model, "score_variants")
    validate_integer("batch_size", batch_size, maximum=MAX_BATCH_SIZE)
    tokenizer = resolve_tokenizer(model, tokenizer)
    if tokenizer is None:
        raise ValueError("The model has no tokenizer: pass tokenizer=.")
    encoder = _VariantEncoder(tokenizer, sequence, model.config.get_excluded_token_ids())
    variants = [variants] if isinstance(variants, str) else list(variants)
    changes = [(index, *change) for index, variant in enumerate(variants) for change in encoder.encode(variant)]
    scores = torch.zeros(len(variants), dtype=torch.get_default_dtype())
    if not changes:
        return scores

    variant_indices, positions, mutant_ids = torch.tensor(changes).unbind(1)
    distinct_positions, position_indices = positions.unique(return_inverse=True)
    distinct_ids, id_indices = mutant_ids.unique(return_inverse=True)
    with eval_mode(model):
        log_ratios = [
            _compute_log_ratios(model, encoder.token_ids, batch_positions, distinct_ids)
            for batch_positions in tqdm(
                distinct_positions.split(batch_size), desc="Scoring", disable=not progress, leave=False
            )
        ]
    change_scores = torch.cat(log_ratios)[position_indices, id_indices]
    return scores.index_add_(0, variant_indices, change_scores.to(scores.dtype))


class _VariantEncoder:
    """Converts variants of one sequence to changes of its tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, sequence: str, excluded_token_ids: Iterable[int]) -> None:
        if not isinstance(sequence, str) or not sequence:
            raise ValueError(f"sequence must be a non-empty string, got {sequence!r:.60}.")
        self.tokenizer = tokenizer
        self.sequence = sequence
        self.token_ids = encode(tokenizer, [sequence])[0]
        unknown_token_id = get_unknown_token_id(tokenizer)
        self.invalid_token_ids = {unknown_token_id, *excluded_token_ids}
        characters = sorted(set(sequence))
        self.residue_ids = dict(zip(characters, encode(tokenizer, characters), strict=True))
        if unknown_token_id in self.token_ids:
            unknown = [character for character, ids in self.residue_ids.items() if unknown_token_id in ids]
            raise ValueError(
                f"sequence has {self.token_ids.count(unknown_token_id):,} unknown tokens under the model's tokenizer"
                + (f", from the characters {''.join(unknown)!r}." if unknown else ".")
            )
        # Then a substitution changes exactly one token, and the sequence need not be tokenized again.
        self.has_one_token_per_residue = [[token_id] for token_id in self.token_ids] == [
            self.residue_ids[character] for character in sequence
        ]

    def encode(self, variant: str) -> list[tuple[int, int]]:
        """Return the position and the new id of each token that `variant` changes."""
        try:
            changes = self._find_changes(self._parse(variant))
            if any(token_id in self.invalid_token_ids for _, token_id in changes):
                raise ValueError("the mutant is not in the model's vocabulary.")
        except ValueError as error:
            raise ValueError(f"Variant {variant!r}: {error}") from None
        return changes

    def _parse(self, variant: str) -> list[_Substitution]:
        substitutions: list[_Substitution] = []
        for text in str(variant).split(":"):
            match = _SUBSTITUTION_PATTERN.fullmatch(text)
            if match is None:
                raise ValueError("expected the wild type, its position and the mutant, as in 'T3A' or 'K2R:A4G'.")
            wild_type, position, mutant = match.groups()
            start = int(position) - 1
            if not 0 <= start < len(self.sequence):
                raise ValueError(f"position {position} is outside the sequence's positions, 1 to {len(self.sequence)}.")
            end = start + len(wild_type)
            if self.sequence[start:end] != wild_type:
                raise ValueError(
                    f"the sequence has {self.sequence[start:end]!r} at position {position}, not {wild_type!r}."
                )
            if any(start < other.end and other.start < end for other in substitutions):
                raise ValueError(f"position {position} is substituted twice.")
            substitutions.append(_Substitution(start, end, mutant))
        return sorted(substitutions)

    def _find_changes(self, substitutions: Sequence[_Substitution]) -> list[tuple[int, int]]:
        if self.has_one_token_per_residue and all(map(self._is_single_token_change, substitutions)):
            candidates = [(start, self.residue_ids[mutant][0]) for start, _, mutant in substitutions]
        else:
            candidates = list(enumerate(self._encode_mutant_sequence(substitutions)))
        return [(position, token_id) for position, token_id in candidates if token_id != self.token_ids[position]]

    def _is_single_token_change(self, substitution: _Substitution) -> bool:
        start, end, mutant = substitution
        if end - start != 1 or len(mutant) != 1:
            return False
        if mutant not in self.residue_ids:
            self.residue_ids[mutant] = encode(self.tokenizer, [mutant])[0]
        return len(self.residue_ids[mutant]) == 1

    def _encode_mutant_sequence(self, substitutions: Sequence[_Substitution]) -> list[int]:
        sequence = self.sequence
        for start, end, mutant in reversed(substitutions):
            sequence = sequence[:start] + mutant + sequence[end:]
        token_ids = encode(self.tokenizer, [sequence])[0]
        if len(token_ids) != len(self.token_ids):
            raise ValueError(
                f"it changes the number of tokens from {len(self.token_ids)} to {len(token_ids)}, so it has no masked "
                "marginal. Compare the whole sequences with evaluate_nelbo."
            )
        return token_ids


def _compute_log_ratios(model: DiffusionLM, token_ids: list[int], positions: Tensor, mutant_ids: Tensor) -> Tensor:
    """Mask each of `positions`, and return `log p(mutant) - log p(wild type)` for each of `mutant_ids`."""
    template = SequenceTemplate.from_config(model.config)
    # A record needs one position for its EOS token.
    window_length = min(len(token_ids), template.content_length - (template.eos_padding_id is not None))
    starts = (positions - window_length // 2).clamp(0, len(token_ids) - window_length)
    rows = [template.build_sequence(token_ids[start : start + window_length]) for start in starts.tolist()]
    input_ids = torch.stack([torch.as_tensor(row["input_ids"]) for row in rows])
    targets = torch.stack([torch.arange(len(rows)), positions - starts + len(template.prefix)], 1)
    wild_type_ids = input_ids[targets[:, 0], targets[:, 1]]
    input_ids[targets[:, 0], targets[:, 1]] = model.config.mask_token_id
    # A time-conditioned model reads the level at which one token is expected to be masked.
    is_content = torch.as_tensor(rows[0]["labels"] != IGNORE_INDEX)
    noise_levels = (is_content.double() / is_content.sum()).expand_as(input_ids)

    output = model(input_ids, noise_levels=noise_levels, logits_to_keep=targets, output_logits=False)
    log_ratios = []
    for logits, chunk in iter_logit_chunks(model, output.last_hidden_state):
        # The softmax normalizer cancels in the ratio.
        wild_type_logits = logits.gather(1, wild_type_ids[chunk, None].to(logits.device))
        log_ratios.append(logits[:, mutant_ids.to(logits.device)] - wild_type_logits)
    return torch.cat(log_ratios).cpu()
