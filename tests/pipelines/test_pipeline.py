import re

import pytest
import torch
import transformers
from helpers.factories import build_backbone, build_model, build_pipeline, build_text_model, make_sentences
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hf_diffusion_lm as hd

PROCESSES = pytest.mark.parametrize("process", ["absorbing", "uniform"])
CHAT_TEMPLATE = "{{ tools[0].function.name if tools }}{% for message in messages %}{{ message.content }}{% endfor %}"


def get_text(outputs):
    (output,) = outputs
    return output["generated_text"]


def get_prompt_ids(pipe, prompt, **options):
    states = []
    pipe(prompt, callback=states.append, **options)
    return states[0].ids[states[0].visible & ~states[0].editable].tolist()


@PROCESSES
def test_pipeline_generates_continues_and_infills(process):
    model = build_text_model(process)
    pipe = build_pipeline(model, suppress_tokens=[model.config.eos_token_id], seed=0)
    assert len(get_text(pipe())) == len(get_text(pipe(""))) == 64
    assert re.fullmatch("the cat .{9}", get_text(pipe("the cat ", max_new_tokens=9)), re.S)
    assert len(get_text(pipe("the cat ", max_new_tokens=9, return_full_text=False))) == 9
    assert re.fullmatch(".{2}a  dog.{5} ran.", get_text(pipe("[MASK*2]a  dog[MASK*5] ran[MASK]")), re.S)
    assert re.fullmatch("a .{3} sat.{4}", get_text(pipe("a [MASK*3] sat", max_new_tokens=4)), re.S)
    assert re.fullmatch(r"\[MASK\*3\]<mask>.", get_text(pipe("[MASK*3]<mask>", infill=False, max_new_tokens=1)), re.S)


def test_call_length_options_override_pipeline_and_model_defaults():
    model = build_text_model()
    model.generation_config.max_new_tokens = 5
    options = {"suppress_tokens": [model.config.eos_token_id]}
    assert len(get_text(build_pipeline(model, **options)("the"))) == 8
    assert len(get_text(build_pipeline(model, **options)("the[MASK*2]a"))) == 6
    assert len(get_text(build_pipeline(model, max_new_tokens=2, **options)("the", max_length=20))) == 20


def test_min_new_tokens_delays_eos():
    model = build_text_model()
    eos_bias = torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor(model.config.eos_token_id), 50)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + eos_bias)
    pipe = build_pipeline(model, return_full_text=False)
    assert get_text(pipe("the")) == ""
    assert len(get_text(pipe("the", min_new_tokens=7))) == 7


@pytest.mark.parametrize("config_fields", [{}, {"process": "uniform"}, {"block_size": 4}, {"records": True}], ids=str)
def test_seeded_output_is_independent_of_batch(config_fields):
    pipe = build_pipeline(build_text_model(**config_fields).double(), seed=4, num_inference_steps=32)
    prompts = ["the", "a [MASK*4] sat", "", "the dog ran home"]
    expected = [pipe(prompt, num_return_sequences=2) for prompt in prompts]
    assert pipe(prompts, num_return_sequences=2) == expected
    assert pipe(iter(prompts), num_return_sequences=2, batch_size=3) == expected
    first, repeated = pipe(["a [MASK*9]"] * 2)
    assert first != repeated
    assert pipe("a [MASK*9]", seed=5) != first
    assert pipe([]) == []


def test_long_prompt_does_not_shrink_batches_of_block_model():
    pipe = build_pipeline(build_text_model(max_position_embeddings=4096, block_size=4))
    batches = pipe.batches(["the"] * 200 + ["a" * 4000], max_new_tokens=1, num_inference_steps=1)
    assert max(map(len, batches)) >= 200


def test_long_prompt_does_not_shrink_or_pad_batches_of_short_prompts():
    model = build_text_model(max_position_embeddings=4096)
    shapes = []
    model.trunk.register_forward_hook(lambda module, inputs, output: shapes.append(inputs[0].shape[:2]))
    build_pipeline(model)(["the"] * 200 + ["a" * 4000], max_new_tokens=2, num_inference_steps=1)
    assert sorted(shapes) == [(1, 4002), (200, 5)]


@PROCESSES
def test_generated_text_has_no_special_tokens(process):
    pipe = build_pipeline(build_text_model(process))
    outputs = pipe(["", "a[MASK*30]a"], temperature=3.0, num_inference_steps=1, num_return_sequences=30, seed=0)
    texts = [[output["generated_text"] for output in samples] for samples in outputs]
    assert not any(re.search("<(mask|pad|eos|unk)>", text) for text in texts[0] + texts[1])
    assert {len(text) for text in texts[1]} == {32}


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_infilling_returns_surrounding_text_unchanged(model_type):
    pipe = build_pipeline(hd.DiffusionLM.from_backbone(*build_backbone(model_type)))
    prefix = "  The CAT\t sat ,on "
    suffix = " a  Mat .\r\n"
    for output in pipe(f"{prefix}[MASK*3]{suffix}", num_return_sequences=10, seed=0):
        assert re.fullmatch(f"{re.escape(prefix)}.+{re.escape(suffix)}", output["generated_text"], re.S)


@pytest.mark.parametrize("trained_on_prompts", [False, True])
def test_trailing_space_of_prompt_belongs_to_next_token(trained_on_prompts):
    tokenizer = hd.train_tokenizer("bpe", make_sentences(50), 300)
    token_ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("mask", "pad", "eos")}
    model = build_model(vocab_size=len(tokenizer), records=True, trained_on_prompts=trained_on_prompts, **token_ids)
    pipe = build_pipeline(model, tokenizer=tokenizer)
    assert tokenizer.decode(get_prompt_ids(pipe, "the cat ")) == "the cat"
    assert get_text(pipe("the cat ", allowed_tokens={0: [" sat"]}, max_new_tokens=1)) == "the cat sat"


def test_chat_with_tools_and_content_parts_is_rendered_as_text():
    model = build_text_model()
    model.tokenizer.chat_template = CHAT_TEMPLATE
    chat = [{"role": "user", "content": [{"type": "text", "text": "a <eos>"}]}]
    prompt_ids = get_prompt_ids(build_pipeline(model), chat, tools=[{"name": "dog"}])
    assert model.tokenizer.decode(prompt_ids, skip_special_tokens=True) == "doga <eos>"


@pytest.mark.parametrize("location", ["content", "content parts", "tools", "negative_prompt"])
def test_chat_over_character_limit_is_refused_before_tokenization(location, monkeypatch):
    monkeypatch.setattr("hf_diffusion_lm.pipelines.prompts.MAX_PROMPT_CHARACTERS", 40)
    model = build_text_model()
    model.tokenizer.chat_template = CHAT_TEMPLATE
    text = "a" * 41
    long_chat = [{"role": "user", "content": text}]
    arguments = {
        "content": {"inputs": long_chat},
        "content parts": {"inputs": [{"role": "user", "content": [{"type": "text", "text": text}]}]},
        "tools": {"tools": [{"name": text}]},
        "negative_prompt": {"negative_prompt": long_chat, "guidance_scale": 2},
    }[location]
    with pytest.raises(ValueError, match="at most 40 characters"):
        build_pipeline(model)(**{"inputs": [{"role": "user", "content": "a"}]} | arguments)


def test_several_masked_spans_are_returned_separately():
    (output,) = build_pipeline(build_text_model())("a [MASK*2] on [MASK*3].", return_full_text=False)
    assert [*map(len, output["fills"])] == [2, 3]
    assert "".join(output["fills"]) == output["generated_text"]


def test_pipeline_without_model_converts_modernbert(hub, tmp_path):
    source, tokenizer = build_backbone("modernbert", tmp_path / "source")
    hub.publish("answerdotai/ModernBERT-base", tmp_path / "source")
    logits = source(**tokenizer("the cat [MASK] home", return_tensors="pt", return_token_type_ids=False)).logits[0, 3]
    token = tokenizer.decode(logits.index_fill(0, torch.tensor(tokenizer.all_special_ids), -99).argmax())
    pipe = transformers.pipeline("discrete-diffusion-generation")
    assert get_text(pipe("the cat [MASK] home", temperature=0)) == f"the cat {token.removeprefix('##')} home"


@pytest.mark.parametrize("is_backbone", [False, True])
def test_pipeline_loads_stored_dtype_unless_overridden(is_backbone):
    model = build_backbone("llama", "model")[0] if is_backbone else build_text_model()
    model.bfloat16().save_pretrained("model")
    assert build_pipeline("model").model.dtype == torch.bfloat16
    assert build_pipeline("model", dtype="float32", device_map="cpu").model.dtype == torch.float32


def test_pipeline_passes_block_size_to_backbone_conversion():
    build_backbone("llama", "model")
    assert build_pipeline("model", model_kwargs={"block_size": 4}).model.config.block_size == 4


def test_labels_condition_each_prompt():
    pipe = build_pipeline(build_text_model(class_names=["card_arrival", "card_lost", "refund"]), seed=0)
    labels = ["card_arrival", "refund", None]
    expected = [pipe("[MASK*40]", label=label) for label in labels]
    assert len({*map(get_text, expected)}) == 3
    assert pipe(["[MASK*40]"] * 3, label=labels, seed=[0] * 3) == expected
    assert pipe(label=["refund", "card_lost"]) == [pipe(label="refund"), pipe(label="card_lost")]
    with pytest.raises(ValueError, match="Did you mean 'card_arrival'"):
        pipe(label="card_arival")


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("the ☃ sat", {}, "lacks '☃'"),
        (["the", "a", "☃"], {}, "Prompt 2: .*lacks '☃'"),
        (["the cat", "a"], {"allowed_tokens": [{0: [999]}, None]}, "Prompt 0: .*999"),
        ("a" * 70, {}, "70 tokens.*context.* is 64"),
        ("[MASK*0]", {}, "from 1 to"),
        ("[MASK*999999999]", {}, "context length, 64"),
        ("a", {"num_inference_steps": 0}, "num_inference_steps"),
        ("a", {"max_tokens": 3}, "Did you mean 'max_new_tokens'"),
        ("a", {"gen_length": 3}, "Use max_new_tokens"),
        ("a", {"label": "x"}, "no classes"),
        ("a", {"cache_policy": "dual"}, "block_length"),
        ("a", {"tools": [{"name": "a"}]}, "tools needs a chat"),
        ([{"role": "user", "content": "a"}], {}, "no chat template"),
        (7, {}, "must be a text"),
    ],
)
def test_batches_with_invalid_input_raises_before_iteration(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        build_pipeline(build_text_model()).batches(inputs, **options)


PROMPT_FRAGMENTS = ["[MASK]", "[MASK*", "[MASK*2]", "[MASK*0]", "[PAD]", "99", *"[]*3a \n-²٣"]


@pytest.fixture(scope="module")
def single_step_pipeline():
    return build_pipeline(build_text_model(), num_inference_steps=1, eos_token_id=[])


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck], max_examples=300)
@given(st.lists(st.sampled_from(PROMPT_FRAGMENTS) | st.text(max_size=2), max_size=6).map("".join))
def test_arbitrary_prompt_keeps_its_text_or_raises_error_with_cause(single_step_pipeline, prompt):
    try:
        text = get_text(single_step_pipeline(prompt))
    except ValueError as error:
        assert re.search(r"MASK\*|tokenizer lacks|context.* is 64", str(error))
    else:
        parts = re.split(r"\[MASK(?:\*[0-9]+)?\]", prompt)
        assert re.fullmatch(".*".join(map(re.escape, parts)) + ".*" * (len(parts) == 1), text, re.S)
