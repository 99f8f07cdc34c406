"""Loading a model's tokenizer without remote code."""

import json
import os
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name
from transformers.utils import cached_file

QM9_TOKENIZER = "yairschiff/qm9-tokenizer"
# A bracket atom, a two-letter element, a two-digit ring closure, or any one character.
SMILES_TOKEN_PATTERN = r"\[[^\]]+\]|Br|Cl|%\d\d|[\s\S]"


def build_smiles_tokenizer(vocabulary: dict[str, int]) -> Tokenizer:
    """Build a tokenizer with one token for each SMILES atom or symbol in `vocabulary`."""
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(SMILES_TOKEN_PATTERN), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def is_residue_tokenizer(tokenizer: PreTrainedTokenizerBase) -> bool:
    """ESM's tokenizer splits a sequence into letters, ignores spaces, and decodes with a space between tokens."""
    return tokenizer.tokenize("ACG") == tokenizer.tokenize("A C G") == ["A", "C", "G"]


def load_saved_tokenizer(
    name_or_path: str, replacement_class: str = "PreTrainedTokenizerFast", **hub_options: Any
) -> PreTrainedTokenizerBase | None:
    """Load the tokenizer that was saved with a model, or return `None`, where `AutoTokenizer` gives an empty one.

    The transformers class `replacement_class` reads the files of a tokenizer whose own class is remote code.
    """
    if os.path.isabs(name_or_path) and not os.path.isdir(name_or_path):
        return None
    path = cached_file(
        name_or_path, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False, **hub_options
    )
    if not path:
        return None
    tokenizer_config = json.loads(Path(path).read_bytes())
    if "auto_map" not in tokenizer_config:
        return AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False, **hub_options)
    class_name = tokenizer_config.get("tokenizer_class") or replacement_class
    tokenizer_class = tokenizer_class_from_name(class_name) or tokenizer_class_from_name(replacement_class)
    tokenizer = tokenizer_class.from_pretrained(name_or_path, **hub_options)
    tokenizer.init_kwargs.pop("auto_map", None)  # a saved copy must not refer to the remote code
    return tokenizer


def load_named_tokenizer(name: str, **hub_options: Any) -> PreTrainedTokenizerBase:
    """Load the tokenizer that `config.tokenizer_name` names."""
    if name != QM9_TOKENIZER:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub_options)
    # That repository's tokenizer is remote code. Its vocabulary is data, whose ids follow five special tokens.
    special_tokens = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "mask", "pad", "unk")}
    atom_ids = json.loads(Path(cached_file(name, "vocab.json", **hub_options)).read_bytes())
    vocabulary = {token: token_id for token_id, token in enumerate(special_tokens.values())}
    vocabulary |= {atom: token_id + len(special_tokens) for atom, token_id in atom_ids.items()}
    return PreTrainedTokenizerFast(tokenizer_object=build_smiles_tokenizer(vocabulary), **special_tokens)
