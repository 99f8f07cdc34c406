"""`DiffusionLM.forward` honors the arguments and conventions of transformers."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import build_backbone, build_model, build_text_model, compute_gradient
from torch import nn
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.models.matmul import aligned_linear

MODEL_BUILDERS = {
    "native": lambda: build_model(absolute_positions=8),
    "adaln": lambda: build_model("uniform", adaln_size=8, num_classes=2, noise_schedule="cosine"),
    "blocks": lambda: build_model("uniform", block_size=4),
    "roberta": lambda: hd.DiffusionLM.from_backbone(*build_backbone("roberta")),
    "llama": lambda: hd.DiffusionLM.from_backbone(*build_backbone("llama")),
    "llama blocks": lambda: hd.DiffusionLM.from_backbone(*build_backbone("llama"), block_size=4),
}


@pytest.fixture(params=MODEL_BUILDERS)
def model(request):
    return MODEL_BUILDERS[request.param]()


@pytest.fixture
def inputs():
    attention_mask = torch.ones(2, 10, dtype=torch.long)
    attention_mask[1, [0, 1, 6]] = 0
    return {"input_ids": torch.randint(5, 11, (2, 10)), "attention_mask": attention_mask, "timesteps": 0.5}


def test_inputs_embeds_give_the_logits_of_input_ids(model, inputs):
    expected = model(**inputs).logits
    inputs_embeds = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_close(model(inputs_embeds=inputs_embeds, **inputs).logits, expected)


def test_default_position_ids_count_tokens_and_other_ids_change_the_logits(model, inputs):
    is_token = inputs["attention_mask"].bool()
    position_ids = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    expected = model(**inputs).logits[is_token]
    assert_close(model(**inputs, position_ids=position_ids).logits[is_token], expected)
    assert not torch.allclose(model(**inputs, position_ids=3 * position_ids).logits[is_token], expected)


def test_logits_to_keep_selects_a_count_positions_or_index_pairs(model, inputs):
    logits = model(**inputs).logits
    output_mask = (torch.rand(2, 10) < 0.5) & inputs["attention_mask"].bool()
    assert_close(model(**inputs, logits_to_keep=3).logits, logits[:, -3:])
    assert_close(model(**inputs, logits_to_keep=torch.tensor([4, -1, 2])).logits, logits[:, [4, -1, 2]])
    assert_close(model(**inputs, logits_to_keep=output_mask.nonzero()).logits, logits[output_mask])
    with pytest.raises(ValueError, match="logits_to_keep must be"):
        model(**inputs, logits_to_keep=output_mask)


def test_hidden_states_hold_every_layer_in_the_input_layout(model, inputs):
    output = model(**inputs, output_hidden_states=True)
    is_token = inputs["attention_mask"][1].bool()
    unpadded = model(inputs["input_ids"][1:, is_token], timesteps=0.5, output_hidden_states=True)
    assert_close(output.logits, model(**inputs).logits)
    assert len(output.hidden_states) == model.config.num_hidden_layers + 1
    for states, expected in zip(output.hidden_states, unpadded.hidden_states, strict=True):
        assert states.shape == (2, 10, model.config.hidden_size)
        assert_close(states[1, is_token], expected[0], rtol=1e-4, atol=1e-4)


def test_head_inputs_complete_a_pass_without_logits(model, inputs):
    output = model(**inputs, output_logits=False)
    assert output.logits is None
    assert_close(model(head_inputs=output.last_hidden_state).logits, model(**inputs).logits)


def test_fullgraph_compilation_gives_the_eager_logits(model, inputs):
    torch.compiler.reset()
    is_token = inputs["attention_mask"].bool()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(**inputs).logits[is_token], model(**inputs).logits[is_token], rtol=1e-4, atol=1e-4)


def test_eager_attention_gives_the_sdpa_logits(model, inputs, monkeypatch):
    expected = model(**inputs).logits
    model.save_pretrained("saved")
    loaded = transformers.AutoModel.from_pretrained("saved", attn_implementation="eager")
    model.set_attn_implementation("eager")
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert_close(loaded(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)


def test_linear_layers_are_plain_and_a_copy_uses_its_own_weights(model, inputs):
    assert {type(module) for module in model.modules() if isinstance(module, nn.Linear)} == {nn.Linear}
    expected = model(**inputs).logits
    duplicate = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_close(duplicate(**inputs).logits, expected)


def test_resized_embeddings_keep_the_old_logits_and_survive_saving(model, inputs):
    vocab_size = model.config.vocab_size
    expected = model(**inputs).logits
    model.resize_token_embeddings(vocab_size + 3, pad_to_multiple_of=64)
    model.save_pretrained("saved")
    loaded = transformers.AutoModel.from_pretrained("saved")
    assert loaded.config.vocab_size == loaded.process.vocab_size == loaded.lm_head.out_features
    assert_close(loaded(**inputs).logits[..., :vocab_size], expected, rtol=1e-4, atol=1e-4)
    new_ids = torch.full((1, 4), vocab_size + 2)
    assert loaded(new_ids, labels=new_ids).loss.isfinite()
    assert vocab_size + 3 in loaded.config.get_excluded_token_ids()


def test_resizing_refuses_to_remove_the_mask_or_to_outgrow_a_prior():
    with pytest.raises(ValueError, match="would remove mask_token_id=11"):
        build_model().resize_token_embeddings(8)
    with pytest.raises(ValueError, match="cannot be resized"):
        build_model("marginal", prior=[1 / 12] * 12).resize_token_embeddings(20)


@pytest.mark.parametrize("name", ["blocks", "llama blocks"])
def test_past_key_values_give_the_logits_of_a_full_pass(name):
    model = MODEL_BUILDERS[name]()
    input_ids = torch.randint(5, 11, (2, 14))
    first = model(input_ids[:, :8], timesteps=0.0, use_cache=True)
    cache = first.past_key_values
    second = model(input_ids[:, 8:], timesteps=0.0, past_key_values=cache)
    expected = model(input_ids, timesteps=0.0).logits
    assert_close(torch.cat([first.logits, second.logits], 1), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match=r"ends inside a block.*crop\(12\)"):
        model(input_ids[:, :2], timesteps=0.0, past_key_values=cache)
    cache.crop(12)
    selected = cache.select_slots(torch.tensor([1, 1]))
    actual = model(input_ids[[1, 1], 12:], timesteps=0.0, past_key_values=selected).logits
    assert_close(actual, expected[[1, 1], 12:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mistral", {"num_key_value_heads": 1}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("gemma2", {"num_key_value_heads": 1, "head_dim": 8, "final_logit_softcapping": 2.0}),
    ],
)
def test_blocks_of_one_token_keep_a_backbones_sliding_window(model_type, fields):
    source, tokenizer = build_backbone(model_type, sliding_window=3, **fields)
    input_ids = torch.randint(5, 15, (2, 12))
    expected = source(input_ids).logits[:, :-1]
    model = hd.DiffusionLM.from_backbone(source, tokenizer, block_size=1)
    cache = model(input_ids[:, :7], use_cache=True).past_key_values
    cached_logits = model(input_ids[:, 7:], past_key_values=cache).logits
    assert_close(model(input_ids).logits[:, 1:, : expected.shape[-1]], expected, rtol=1e-4, atol=1e-4)
    assert_close(cached_logits[..., : expected.shape[-1]], expected[:, 6:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("by_name", [False, True])
def test_bfloat16_conversion_keeps_rotary_frequencies_in_float32(by_name):
    source, tokenizer = build_backbone("llama", "source")
    model = hd.DiffusionLM.from_backbone("source" if by_name else source, tokenizer, dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert torch.equal(model.trunk.body.rotary_emb.inv_freq, source.model.rotary_emb.inv_freq)


def test_a_saved_backbone_config_holds_no_local_path(tmp_path):
    build_backbone("llama", "source")
    hd.DiffusionLM.from_backbone(str(tmp_path / "source")).save_pretrained("saved")
    assert str(tmp_path) not in Path("saved/config.json").read_text()


@pytest.mark.parametrize("num_classes", [None, 2])
def test_the_stock_trainer_reports_eval_loss_and_keeps_class_labels(num_classes):
    model = build_model(num_classes=num_classes)
    seen_names = set()
    model.register_forward_pre_hook(lambda _, args, kwargs: seen_names.update(kwargs), with_kwargs=True)
    extra_columns = {"class_labels": 1} if num_classes else {}
    rows = [{"input_ids": ids, "labels": ids, **extra_columns} for ids in torch.randint(11, (4, 8)).tolist()]
    args = transformers.TrainingArguments("run", use_cpu=True, report_to="none")
    assert transformers.Trainer(model, args, eval_dataset=rows).evaluate()["eval_loss"] > 0
    assert ("class_labels" in seen_names) == bool(num_classes)
    assert "class_labels" in inspect.signature(model.forward).parameters


def test_masked_language_modeling_batches_are_refused():
    model = build_text_model()
    collator = transformers.DataCollatorForLanguageModeling(model.tokenizer, mlm_probability=0.5)
    with pytest.raises(ValueError, match=r"labels must equal input_ids.*DataCollatorForLanguageModeling"):
        model(**collator([model.tokenizer("the cat sat on a mat")]))


def test_a_tokenizer_with_another_mask_token_is_refused():
    tokenizer = build_text_model().tokenizer
    model = build_model(vocab_size=len(tokenizer), mask_token_id=(tokenizer.mask_token_id + 5) % len(tokenizer))
    with pytest.raises(ValueError, match=f"the tokenizer's mask token has id {tokenizer.mask_token_id}"):
        model.tokenizer = tokenizer
    tokenizer = build_backbone("gpt2")[1]
    with pytest.raises(ValueError, match="Add a mask token"):
        build_model(vocab_size=len(tokenizer)).tokenizer = tokenizer


def test_a_config_edit_changes_the_process_at_once():
    model = build_model("uniform")
    input_ids = torch.randint(10, (4, 8))
    compute_gradient(model, input_ids)
    model.config.excluded_token_ids = [11]
    model.config.num_train_timesteps = 5
    expected = compute_gradient(build_model("uniform", excluded_token_ids=[11], num_train_timesteps=5), input_ids)
    assert_close(compute_gradient(model, input_ids), expected)
    model.config.noise_schedule = "cosin"
    with pytest.raises(ValueError, match="Did you mean 'cosine'"):
        compute_gradient(model, input_ids)


def test_a_failed_save_leaves_the_previous_model_unchanged(monkeypatch):
    model = build_text_model()
    model.save_pretrained("saved")
    expected = {path.name: path.read_bytes() for path in Path("saved").iterdir()}
    model.lm_head.bias.data += 1

    def fail(directory):
        raise OSError("No space left on device")

    monkeypatch.setattr(model.tokenizer, "save_pretrained", fail)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained("saved")
    assert {path.name: path.read_bytes() for path in Path("saved").iterdir()} == expected


def test_saving_in_shards_removes_the_previous_weight_file():
    model = build_model()
    model.save_pretrained("saved")
    model.lm_head.bias.data += 1
    model.save_pretrained("saved", max_shard_size="10KB")
    assert_close(transformers.AutoModel.from_pretrained("saved").lm_head.bias, model.lm_head.bias)


def test_aligned_linear_equals_the_plain_one():
    states = torch.randn(5, 8)
    layer = nn.Linear(8, 70)
    assert_close(aligned_linear(states, layer.weight, layer.bias), layer(states))
