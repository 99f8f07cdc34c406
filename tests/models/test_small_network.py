"""The config fields that `create_model` sets for small networks."""

import pytest
import torch
from helpers.factories import build_model
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.models.conversion import reconfigure
from hf_diffusion_lm.training.optimizer import MuonAdamW


def build_counting_model(**config_fields):
    model = build_model(max_token_count=3, attention_interval=2, embedding_scale=3.0, **config_fields).double()
    torch.nn.init.normal_(model.trunk.token_counts.weight)  # Its zero initialization would hide errors.
    return model


@pytest.mark.parametrize("adaln_size", [None, 8])
def test_layer_without_attention_equals_a_layer_whose_attention_outputs_zero(adaln_size):
    fields = {"num_hidden_layers": 3, "adaln_size": adaln_size}
    sparse_model = build_model("uniform", attention_interval=2, **fields)
    full_model = build_model("uniform", **fields)
    missing_names = full_model.load_state_dict(sparse_model.state_dict(), strict=False).missing_keys
    assert missing_names == [f"trunk.layers.1.{name}.weight" for name in ("attention_norm", "qkv", "out")]
    torch.nn.init.zeros_(full_model.trunk.layers[1].out.weight)
    input_ids = torch.randint(12, (2, 9))
    assert_close(sparse_model(input_ids, timesteps=0.5).logits, full_model(input_ids, timesteps=0.5).logits)


def test_token_counts_add_one_vector_for_each_capped_count():
    model = build_counting_model()
    input_ids = torch.tensor([[0, 0, 0, 0, 0, 5, 5, 11]])
    table = model.trunk.token_counts.weight.view(12, 4, -1)
    counts = [3, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 1]
    expected = 3 * model.get_input_embeddings()(input_ids) + 0.3 * table[range(12), counts].sum(0)
    assert_close(model(input_ids, output_hidden_states=True).hidden_states[0], expected)


def test_token_counts_ignore_padding_and_accept_embeddings():
    model = build_counting_model()
    input_ids = torch.randint(12, (2, 9))
    attention_mask = torch.arange(9) >= torch.tensor([[4], [0]])
    logits = model(input_ids, attention_mask).logits
    assert_close(logits[0, 4:], model(input_ids[:1, 4:]).logits[0])
    embeddings = model.get_input_embeddings()(input_ids)
    assert_close(model(inputs_embeds=embeddings, attention_mask=attention_mask).logits, logits)


@pytest.mark.parametrize("cache_policy", ["prefix", "dual"])
def test_token_counts_under_an_approximate_cache_cover_the_whole_sequence(cache_policy):
    model = build_counting_model()
    for layer in model.trunk.layers:  # Without other mixing, the counts are the only context and the cache is exact.
        torch.nn.init.zeros_(layer.mixing)
    torch.nn.init.zeros_(model.trunk.layers[1].out.weight)
    input_ids = torch.randint(11, (3, 6))
    attention_mask = torch.arange(6) >= torch.tensor([[0], [2], [5]])
    options = {"max_new_tokens": 12, "block_length": 4, "seed": 0}
    expected = model.generate(input_ids, attention_mask, **options)
    assert torch.equal(model.generate(input_ids, attention_mask, cache_policy=cache_policy, **options), expected)


def test_token_counts_are_refused_with_blocks_and_dropped_by_fine_tuning_into_blocks():
    with pytest.raises(ValueError, match="max_token_count"):
        build_model(max_token_count=3, block_size=4)
    model = build_counting_model()
    reconfigure(model, block_size=4)
    model.save_pretrained("model")
    assert hd.DiffusionLM.from_pretrained("model").trunk.token_counts is None


def test_tied_model_starts_with_unit_logits_and_reloads():
    config = hd.DiffusionLMConfig.from_size("tiny", vocab_size=500, tie_word_embeddings=True, embedding_scale=3.0)
    model = hd.DiffusionLM(config).eval()
    input_ids = torch.randint(500, (2, 64))
    logits = model(input_ids).logits
    assert logits.std().item() == pytest.approx(1, abs=0.2)
    model.save_pretrained("model")
    assert_close(hd.DiffusionLM.from_pretrained("model")(input_ids).logits, logits)


def test_muon_decays_the_token_tables_and_no_other_adamw_parameter():
    model = build_model()
    initial_weights = {name: value.detach().clone() for name, value in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    MuonAdamW(model, 0.1, (0.9, 0.99), 1e-8, 0.5).step()
    for name, value in model.named_parameters():
        is_decayed = value.ndim == 2 and not name.endswith("mixing")
        assert_close(value, initial_weights[name] * (0.95 if is_decayed else 1))


def test_training_noise_range_sets_the_mask_rates_of_training_and_not_of_the_bound():
    model = build_model(training_loss="cross_entropy", training_noise_range=[0.25, 0.5], max_position_embeddings=8)
    input_ids = torch.randint(11, (950, 8))

    def count_sequences(**options):
        mask_counts = (model.corrupt(input_ids, **options).noisy_ids == 11).sum(1)
        return mask_counts.bincount()[1:].double()

    assert_close(count_sequences(), torch.full((8,), 950 / 8).double(), atol=1, rtol=0)
    model.train()
    assert_close(count_sequences(), torch.tensor([75, 75, 250, 250, 75, 75, 75, 75]).double(), atol=1, rtol=0)
    assert model.corrupt(input_ids).nelbo_weights is None
    model.config.training_loss = "nelbo"
    assert_close(count_sequences(), torch.full((8,), 950 / 8).double(), atol=1, rtol=0)


@pytest.mark.parametrize("noise_range", [[0.5], [0.7, 0.2], [0.1, 1.5], "ab"])
def test_invalid_training_noise_range_is_refused(noise_range):
    with pytest.raises(ValueError, match="training_noise_range"):
        build_model(training_noise_range=noise_range)
