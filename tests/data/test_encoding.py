"""Trained tokenizers, special-token names, and agreement with a tokenizer's own encoding."""

import pytest
import transformers
from helpers.data_samples import SUBWORD_KINDS, build_subword_tokenizer, prepare_file
from helpers.factories import make_sentences, write_file, write_jsonl_file
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_diffusion_lm as hd
from hf_diffusion_lm.data import examples as examples_module
from hf_diffusion_lm.data.encoding import count_unknown_tokens, decode, encode
from hf_diffusion_lm.data.examples import Example, encode_examples, encode_prompts


@pytest.mark.parametrize("kind", ["char", "byte", "bpe", "smiles"])
@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(text=st.text())
def test_trained_tokenizer_round_trips_text_with_special_token_names(kind, text):
    text += " the [MASK] <mask><eos><unk> cat . "
    tokenizer = hd.train_tokenizer(kind, [text], 300)
    (ids,) = encode(tokenizer, [text])
    assert ids == tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert tokenizer.encode("<mask>") == [tokenizer.mask_token_id]
    assert decode(tokenizer, ids) == text
    assert set(ids).isdisjoint(tokenizer.all_special_ids)


def test_smiles_tokenizer_has_one_token_per_atom_after_reloading():
    hd.train_tokenizer("smiles", ["Clc1[nH]C%12Br"]).save_pretrained("saved")
    tokens = transformers.AutoTokenizer.from_pretrained("saved").tokenize("Clc1[nH]C%12Br")
    assert tokens == ["Cl", "c", "1", "[nH]", "C", "%12", "Br"]


@pytest.mark.parametrize("kind", SUBWORD_KINDS)
def test_special_token_names_stay_text_in_subword_tokenizers(kind):
    tokenizer = build_subword_tokenizer(kind)
    text = "<s>old</s> <mask> the <unk>cat<|im_end|>"
    (ids,) = encode(tokenizer, [text])
    assert min(ids) >= 6
    assert decode(tokenizer, ids) == text
    assert tokenizer.encode("<mask>") == [tokenizer.mask_token_id]


def test_text_that_normalizes_to_special_token_name_stays_text():
    tokenizer = build_subword_tokenizer("unigram")
    fullwidth_name = "\uff1cmask\uff1e"
    assert tokenizer.mask_token_id in tokenizer.encode(fullwidth_name)
    assert tokenizer.mask_token_id not in encode(tokenizer, [fullwidth_name])[0]
    assert (
        tokenizer.mask_token_id not in encode_prompts(tokenizer, [[{"role": "user", "content": fullwidth_name}]], ())[0]
    )


def test_special_token_added_after_first_use_stays_text():
    tokenizer = build_subword_tokenizer("byte_level")
    encode(tokenizer, ["<mask>"])
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    assert tokenizer.pad_token_id not in encode(tokenizer, ["a [PAD]"])[0]


def test_python_tokenizer_encodes_protein_per_residue_and_decodes_without_spaces():
    vocabulary = ["<cls>", "<pad>", "<eos>", "<unk>", *"ACDEFGHIKLMNPQRSTVWY", "<mask>"]
    tokenizer = transformers.EsmTokenizer(write_file("vocab.txt", "\n".join(vocabulary)))
    ids, ids_with_name = encode(tokenizer, ["MKTAYIAK", "MK<mask>A"])
    assert ids == tokenizer.encode("MKTAYIAK", add_special_tokens=False)
    assert decode(tokenizer, ids) == "MKTAYIAK"
    assert tokenizer.mask_token_id not in ids_with_name
    assert count_unknown_tokens(tokenizer, ids_with_name) > count_unknown_tokens(tokenizer, ids) == 0


@pytest.mark.parametrize("kind", SUBWORD_KINDS)
@pytest.mark.parametrize("target", ["cat sat", "%"])
def test_boundary_space_is_scored_whichever_side_has_it(kind, target):
    tokenizer = build_subword_tokenizer(kind)
    in_prompt, in_target = encode_examples(tokenizer, [Example(target, "on the "), Example(" " + target, "on the")])
    assert in_prompt == in_target
    assert in_prompt.input_ids == tokenizer.encode("on the " + target)
    assert in_prompt.input_ids[: in_prompt.prompt_length] == encode_prompts(tokenizer, ["on the "], ())[0]


def test_token_that_spans_prompt_boundary_is_scored():
    tokenizer = build_subword_tokenizer("byte_level")
    ((input_ids, prompt_length, _),) = encode_examples(tokenizer, [Example("at", "the c")])
    assert decode(tokenizer, input_ids[prompt_length:]) == " cat"


@pytest.mark.parametrize("kind", SUBWORD_KINDS)
def test_long_text_in_passages_equals_tokenizers_own_encoding(kind, monkeypatch):
    tokenizer = build_subword_tokenizer(kind)
    tokenizer.save_pretrained("tokenizer")
    text = "\n\n".join(make_sentences(2000))
    expected = tokenizer.encode(text)
    validation_file = write_jsonl_file(["other"], "validation.jsonl")
    data = prepare_file(write_file("a.txt", text), tokenizer_name="tokenizer", validation_file=validation_file)
    assert data.train.tokens.tolist() == expected
    monkeypatch.setattr(examples_module, "MAX_UNSPLIT_CHARACTERS", 100)
    assert encode_examples(tokenizer, [Example(text)])[0].input_ids == expected
