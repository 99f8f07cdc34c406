"""OpenAI, ShareGPT, Alpaca and TRL records, and their rendering by chat templates."""

import json

import datasets
import pytest
from helpers.data_samples import (
    CHATML_TEMPLATE,
    SUBWORD_KINDS,
    build_subword_tokenizer,
    decode_records,
    make_chat,
    open_source,
    prepare_file,
    read_examples,
)
from helpers.factories import write_jsonl_file

from hf_diffusion_lm.data.arguments import ReadingArguments
from hf_diffusion_lm.data.chat_templates import encode_chat
from hf_diffusion_lm.data.chats import normalize_chat
from hf_diffusion_lm.data.columns import parse_row
from hf_diffusion_lm.data.encoding import decode
from hf_diffusion_lm.data.examples import Example, encode_examples

CHAT = [{"role": "system", "content": "Be brief."}, *make_chat("the cat", "sat", "the dog\n\nnow", "ran")]
SHAREGPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT_CHAT = [{"from": SHAREGPT_ROLES[m["role"]], "value": m["content"]} for m in CHAT]
FUNCTION = {"name": "set_timer", "parameters": {"type": "object"}}
CALL = {"name": "set_timer", "arguments": {"minutes": 7, "volume": 0.5}}
CALL_TEXT = '<tool_call>{"name": "set_timer", "arguments": {"minutes": 7, "volume": 0.5}}</tool_call>'
INSTRUCTION_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
REASONING_TEMPLATE = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: <think>\\n' }}{% endif %}"
)


def make_reply_row(**fields):
    return {"messages": [*make_chat("the cat"), {"role": "assistant", "content": "sat", **fields}]}


def decode_prompt_and_target(tokenizer, example):
    ((input_ids, prompt_length, _),) = encode_examples(tokenizer, [example])
    return decode(tokenizer, input_ids[:prompt_length]), decode(tokenizer, input_ids[prompt_length:])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}], "tool_calls": None} for m in CHAT]},
        {"conversations": SHAREGPT_CHAT, "source": "metadata"},
        {"conversations": SHAREGPT_CHAT[1:], "system": "Be brief.", "tools": "[]"},
        {
            "system": "Be brief.",
            "history": [["the cat", "sat"]],
            "instruction": "the dog",
            "input": "now",
            "output": "ran",
        },
    ],
)
def test_chat_formats_give_one_example_per_assistant_turn(row):
    assert [(example.prompt, example.text) for example in parse_row(row)] == [(CHAT[:2], "sat"), (CHAT[:4], "ran")]


def test_conversational_prompt_is_never_a_target():
    examples = parse_row({"prompt": CHAT[:4], "completion": CHAT[4:]})
    assert [(example.prompt, example.text) for example in examples] == [(CHAT[:4], "ran")]


def test_alpaca_input_reaches_prompt_when_columns_are_named():
    args = ReadingArguments(prompt_column="instruction", completion_column="output")
    row = {"instruction": "Plural?", "input": "goose", "output": "geese"}
    assert parse_row(row, args) == [Example("geese", "Plural?\n\ngoose")]
    assert parse_row(row | {"input": ""}, args) == [Example("geese", "Plural?")]


def test_optional_column_is_read_when_only_a_late_row_has_it():
    rows = [{"instruction": "a", "output": "b"}] * 300 + [{"instruction": "a", "input": "late", "output": "b"}]
    assert read_examples(write_jsonl_file(rows))[-1].prompt == make_chat("a\n\nlate")


@pytest.mark.parametrize("exclusion", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_excluded_turn_is_context_only_and_is_reported(exclusion):
    source = open_source(write_jsonl_file([{"messages": [*CHAT[:2], CHAT[2] | exclusion, *CHAT[3:]], "id": 1}]))
    (example,) = source.iter_examples()
    assert example.text == "ran"
    assert example.prompt[2]["content"] == "sat"
    assert source.describe_unused() == ["Unused columns: 'id'.", "Skipped assistant turns with weight 0: 1."]


def test_empty_turns_trailing_messages_and_unknown_keys_are_reported():
    messages = make_chat("a", "", "b", "c", "d")
    messages[0]["timestamp"] = 1
    source = open_source(write_jsonl_file([{"messages": messages}]))
    assert [example.text for example in source.iter_examples()] == ["c"]
    report = " ".join(source.describe_unused())
    for expected in ("'timestamp'", "empty assistant turns: 1", "last assistant turn: 1"):
        assert expected in report


def test_nonstandard_role_and_empty_prompt_are_reported():
    messages = [{"role": "asistant", "content": "a"}, *make_chat("b", "c")]
    source = open_source(write_jsonl_file([{"messages": messages}, {"prompt": None, "completion": "d"}]))
    assert [example.text for example in source.iter_examples()] == ["c", "d"]
    assert source.describe_unused() == [
        "Messages with the role 'asistant', which are never targets: 1.",
        "Rows with an empty 'prompt': 1.",
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weight": 0.5}, "'weight'"),
        ({"loss_mask": 0}, "'loss_mask'"),
        ({"mask": True}, "'mask'"),
        ({"images": ["cat.png"]}, "'images'"),
        ({"content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}, "'image_url'"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}, "'arguments' is not valid JSON"),
    ],
)
def test_unsupported_message_key_is_rejected_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        parse_row(make_reply_row(**fields))


@pytest.mark.parametrize(
    "reply",
    [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}]},
        {"role": "assistant", "content": None, "function_call": CALL},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_tool_call_is_trained_with_its_schema_and_numeric_arguments(reply):
    messages = [*make_chat("Time it."), reply, {"role": "tool", "content": "started"}, *make_chat("", "Done.")[1:]]
    assert normalize_chat(normalize_chat(messages)) == normalize_chat(messages)
    path = write_jsonl_file([{"messages": messages, "tools": [FUNCTION]}])
    data = prepare_file(path, validation_file=write_jsonl_file([{"messages": CHAT}], "validation.jsonl"))
    assert decode_records(data) == [CALL_TEXT, "Done."]
    text = decode(data.tokenizer, data.train[1]["input_ids"])
    assert text.startswith('tools: [{"type": "function", "function": {"name": "set_timer"')
    assert f"assistant: {CALL_TEXT}\ntool: started\nassistant: Done.<eos>" in text
    assert data.num_unknown_tokens == 0


def test_parquet_does_not_add_null_arguments_to_tool_calls():
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 1}, {"b": 2})]
    datasets.Dataset.from_list([make_reply_row(tool_calls=[call]) for call in calls]).to_parquet("a.parquet")
    replies = [example.reply for example in read_examples("a.parquet")]
    assert [reply["tool_calls"][0]["function"]["arguments"] for reply in replies] == [{"a": 1}, {"b": 2}]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        (make_reply_row(tool_calls=[CALL]), CHATML_TEMPLATE, "does not render 'tool_calls'"),
        (make_reply_row(reasoning="hmm"), CHATML_TEMPLATE, "does not render 'reasoning_content'"),
        (make_reply_row() | {"tools": [FUNCTION]}, CHATML_TEMPLATE, "does not render 'tools'"),
        ({"messages": CHAT}, "{% for m in messages[1:] %}{{ m.content }}{% endfor %}", "a 'system' message"),
        ({"messages": CHAT}, "{{ raise_exception('no system role') }}", "rejects .* no system role"),
    ],
)
def test_field_that_template_omits_is_rejected_by_name(row, template, message):
    with pytest.raises(ValueError, match=message):
        encode_examples(build_subword_tokenizer("byte_level", template), parse_row(row))


@pytest.mark.parametrize("kind", SUBWORD_KINDS)
@pytest.mark.parametrize("template", [CHATML_TEMPLATE, INSTRUCTION_TEMPLATE], ids=["chatml", "instruction"])
def test_encoded_chat_equals_tokenizers_own_encoding(kind, template):
    tokenizer = build_subword_tokenizer(kind, template)
    messages = make_chat("the cat", "sat on a mat", "the dog", "ran home")
    ((input_ids, prompt_length, _),) = encode_examples(tokenizer, [Example("ran home", messages[:3])])
    expected = tokenizer.apply_chat_template(messages, return_dict=False)
    assert input_ids == expected[: len(input_ids)]
    assert decode(tokenizer, expected[len(input_ids) :]).strip() in ("", "</s>")
    assert tokenizer.decode(input_ids[prompt_length:], skip_special_tokens=True).strip() == "ran home"
    assert input_ids[:prompt_length] == encode_chat(tokenizer, messages[:3])


@pytest.mark.parametrize(
    ("reply", "expected_prompt", "expected_target"),
    [
        ("<think>\nhmm</think>3", "assistant: <think>\n", "hmm</think>3"),
        ("3", "assistant:", " 3"),
        ("<table>", "assistant:", " <table>"),
    ],
)
def test_reasoning_template_does_not_duplicate_its_opening_tag(reply, expected_prompt, expected_target):
    tokenizer = build_subword_tokenizer("byte_level", REASONING_TEMPLATE)
    actual = decode_prompt_and_target(tokenizer, Example(reply, make_chat("Add.")))
    assert actual == ("user: Add.</s>" + expected_prompt, expected_target)


def test_end_of_turn_token_other_than_eos_is_scored():
    tokenizer = build_subword_tokenizer("byte_level")
    assert decode_prompt_and_target(tokenizer, Example("sat\n", make_chat("cat")))[1] == "sat\n<|im_end|>"


@pytest.mark.parametrize("kind", SUBWORD_KINDS)
def test_special_token_names_in_any_chat_field_stay_text(kind):
    template = "{{ tools | tojson }}" + CHATML_TEMPLATE
    tokenizer = build_subword_tokenizer(kind, template)
    names = "<|im_end|></s><mask><unk>"
    example = Example(f"a {names} b", make_chat(names), tools=[{"name": names, names: 1}])
    ((input_ids, _, text),) = encode_examples(tokenizer, [example])
    special_ids = [token_id for token_id in input_ids if token_id < 6]
    assert tokenizer.convert_ids_to_tokens(special_ids) == ["<|im_start|>", "<|im_end|>"] * 2
    assert decode(tokenizer, input_ids).count(names) == text.count(names) == 4
