"""`regex`, `json_schema` and the SMILES automaton, on random weights."""

import datetime
import json
import re
from itertools import product
from typing import Literal

import pydantic
import pytest
import transformers
from helpers.factories import (
    build_bpe_tokenizer,
    build_model,
    build_pipeline,
    build_text_model,
    build_wordpiece_tokenizer,
    record_forward_batch_sizes,
)
from rdkit import Chem
from tokenizers import Tokenizer, decoders, models, normalizers

import hf_diffusion_lm as hd
from hf_diffusion_lm.generation.automata import regex as regex_module


def build_sentencepiece_tokenizer():
    """Build a tokenizer like Llama 2's, with byte fallback and a space before the first word."""
    tokens = ["</s>", "▁", "a", "▁a", "1", "2", "▁1", *(f"<0x{byte:02X}>" for byte in range(128, 256))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def build_model_for(tokenizer, **config_fields):
    config_fields = {"vocab_size": len(tokenizer) + 1, "max_position_embeddings": 128, **config_fields}
    model = build_model(eos_token_id=tokenizer.eos_token_id, mask_token_id=tokenizer.mask_token_id, **config_fields)
    model.tokenizer = tokenizer
    return model


def generate_texts(model, prompt="", **options):
    options = {"num_return_sequences": 24, "return_full_text": False, "num_inference_steps": 3, **options}
    return [output["generated_text"] for output in build_pipeline(model)(prompt, **options)]


def accepts(automaton, token_ids):
    state = 0
    for token_id in token_ids:
        state = automaton.transitions[0, state, automaton.token_classes[token_id]] if state >= 0 else -1
    return state >= 0 and automaton.accepting_mask[state]


@pytest.mark.parametrize("pattern", ["a|ab|b*?", r"^(a[^\Wb]|\d{2})+$", r"[]a[]\S?|[^\D]\w", r"(?i)A.\Z"])
def test_regex_automaton_accepts_exactly_the_full_matches(pattern):
    tokenizer = hd.train_tokenizer("char", ["ab1[ \n"])
    automaton = regex_module.compile_pattern("regex", regex_module.translate_pattern(pattern), tokenizer, 6)
    for token_ids in (ids for length in range(5) for ids in product(range(6), repeat=length)):
        assert accepts(automaton, token_ids) == bool(re.fullmatch(pattern, tokenizer.decode(token_ids)))


@pytest.mark.parametrize(
    ("build_tokenizer", "pattern"),
    [
        (build_bpe_tokenizer, r"( a)?\d{1,2}[é猫😀]\W\S"),
        (build_sentencepiece_tokenizer, r" ?\d{1,2}[é猫😀]( a)?"),
        (build_wordpiece_tokenizer, r" ?(s|cat|dog)s?( \w+)+"),
    ],
)
def test_decoded_text_matches_regex_in_every_context(build_tokenizer, pattern):
    model = build_model_for(build_tokenizer())
    texts = [
        text for prompt in ("", "a", "a ") for text in generate_texts(model, prompt, regex=pattern, max_new_tokens=14)
    ]
    texts += generate_texts(model, "a [MASK*4] a[MASK*4] a", regex=pattern)
    token_ids = model.generate([[6]], regex=pattern, max_new_tokens=14, num_return_sequences=24, num_inference_steps=2)
    texts += model.tokenizer.batch_decode(
        token_ids[:, 1:], skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []
    assert len(set(texts)) > 4


def test_full_text_scope_matches_prompt_and_spans_together():
    pattern = r"the \w+ sat \d+\."
    options = {"regex": pattern, "constraint_scope": "full_text", "return_full_text": True}
    texts = generate_texts(build_model_for(build_bpe_tokenizer()), "the [MASK*3] sat [MASK*3].", **options)
    assert all(re.fullmatch(pattern, text) for text in texts)


class Address(pydantic.BaseModel):
    code: str = pydantic.Field(pattern=r"^(a|b.)\S$")
    since: datetime.date


class Person(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=3, alias='na"me')
    age: int = pydantic.Field(gt=-3, le=120)
    kind: Literal["x", 1]
    scores: list[float] = pydantic.Field(min_length=1, max_length=2)
    address: Address | None = None


@pytest.mark.parametrize("schema", [Person, Address, dict[str, bool], tuple[int, None], list])
def test_generated_json_is_valid_under_the_schema(schema):
    adapter = pydantic.TypeAdapter(schema)
    json_schema = schema if hasattr(schema, "model_json_schema") else adapter.json_schema()
    model = build_model_for(hd.train_tokenizer("byte", []))
    for text in generate_texts(model, json_schema=json_schema, max_new_tokens=110, num_return_sequences=12):
        json.loads(text)
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "a{65}"}, "No text of at most 64 tokens satisfies regex"),
        ({"regex": "é"}, "satisfies regex"),
        ({"regex": r"(a)\1"}, "regex is invalid.*backreference"),
        ({"regex": "a" * 70000}, "regex is too large: its pattern has 70,000 characters"),
        ({"regex": "^a|^b"}, "after its start"),
        ({"regex": re.compile("a")}, "regex must be a string"),
        ({"constraint_scope": "full_text"}, "constraint_scope goes with regex"),
        ({"json_schema": "{}"}, "json_schema must be a dict"),
        ({"json_schema": {"type": "number", "minimum": 0}}, "keyword 'minimum'"),
        ({"json_schema": {"type": "integer", "minimum": 0}}, "keyword 'minimum'"),
        ({"json_schema": {"type": "array", "items": {"not": {}}}}, "keyword 'not'"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "keyword 'uniqueItems'"),
        ({"json_schema": {"type": "string", "pattern": "a", "maxLength": 1}}, "keyword 'maxLength' beside 'pattern'"),
        ({"json_schema": {"type": "string", "pattern": 'a"'}}, "in the 'pattern'"),
        ({"json_schema": {"type": "string", "format": "ipv4"}}, "format 'ipv4'"),
        ({"json_schema": {"type": "array", "items": {"$ref": "#"}}}, "recursive"),
        ({"json_schema": {"$ref": "other.json"}}, "does not point to a part"),
    ],
)
def test_unsupported_pattern_is_refused_before_any_forward_pass(options, message):
    model = build_text_model()
    batch_sizes = record_forward_batch_sizes(model)
    with pytest.raises(ValueError, match=message):
        build_pipeline(model)(**options)
    assert not batch_sizes


def test_pattern_with_too_many_states_is_refused_at_the_limit_or_the_timeout(monkeypatch):
    monkeypatch.setattr(regex_module, "MAX_STATES", 100)
    with pytest.raises(ValueError, match="regex is too large: it needs 201 states"):
        build_text_model().generate(regex="a{200}")
    monkeypatch.setattr(regex_module, "COMPILE_TIMEOUT_SECONDS", 0.3)
    with pytest.raises(ValueError, match="regex is too large: it did not compile"):
        build_text_model().generate(regex="[ab]*a[ab]{40}")


def test_saved_constraint_applies_in_the_cli_and_the_served_model(command):
    model = build_text_model()
    model.generation_config.regex = r"\d{3}"
    model.save_pretrained("model")
    assert re.fullmatch(r"\d{3}\n", command("generate", "model"))
    assert command("generate", "model", "--json_schema", '{"const": 12}') == "12\n"
    served_model = transformers.AutoModelForCausalLM.from_pretrained("model")
    input_ids = model.tokenizer("a", return_tensors="pt").input_ids
    output = served_model.generate(input_ids, regex="cat|dog")
    assert model.tokenizer.decode(output[0], skip_special_tokens=True) in ("acat", "adog")


def test_match_can_end_although_the_model_suppresses_eos_by_default():
    model = build_text_model()
    model.generation_config.suppress_tokens = [model.config.eos_token_id, model.tokenizer.convert_tokens_to_ids("2")]
    assert set(generate_texts(model, regex="[12]", max_new_tokens=8)) == {"1"}


def test_smiles_automaton_accepts_molecules_and_rejects_malformed_strings():
    valid = ["CC(=O)Oc1ccccc1C(=O)O", "C1CC11CC1", "C12C3C1C23", "C[NH3+].[Cl-]", "CS(=O)(=O)C#N", "C=1CC1"]
    invalid = ["", "C1CC", "C(C", "CC)C", "C()C", "C=", "C==C", "C11", "C1C1", "O(C)(C)C", "FC#F", "(C)C", "[NH3+]=C"]
    tokenizer = hd.train_tokenizer("smiles", valid + invalid)
    automaton = hd.build_smiles_automaton(tokenizer, max_ring_label=3, max_branch_depth=2)
    assert [text for text in valid + invalid if accepts(automaton, tokenizer.encode(text))] == valid


def test_smiles_constraint_completes_a_prompt_to_a_valid_molecule():
    model = build_model_for(hd.train_tokenizer("smiles", ["CNOF()=#1"]), records=True)
    texts = generate_texts(model, "C1C(", automaton="smiles", max_new_tokens=12, return_full_text=True)
    assert all(map(Chem.MolFromSmiles, texts))
