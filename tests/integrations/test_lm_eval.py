"""`DiffusionHarnessLM` against the harness's own `hf` backend, and its interface."""

import pytest
import torch
from helpers.factories import build_backbone, build_text_model, make_sentences

import hf_diffusion_lm as hd

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

from hf_diffusion_lm.integrations.lm_eval import DiffusionHarnessLM

LONG_TEXT = " ".join(make_sentences(20))
CONTEXTS = ["the cat", "a dog ran ", "Bird\n", LONG_TEXT]


def build_requests(request_type, arguments):
    return [Instance(request_type, {}, args, index, ("task", index, 1)) for index, args in enumerate(arguments)]


def run_requests(backend, request_type, arguments):
    return getattr(backend, request_type)(build_requests(request_type, arguments))


@pytest.fixture
def backends():
    """The `hf` backend on a GPT-2, and ours on the same weights in blocks of one token."""
    model, tokenizer = build_backbone("gpt2", "gpt2")
    return HFLM(model, tokenizer=tokenizer, max_length=47), DiffusionHarnessLM("gpt2", block_size=1, batch_size=3)


def test_loglikelihood_and_truncation_match_the_hf_backend(backends):
    reference, backend = backends
    bos_token = reference.tokenizer.bos_token
    pairs = [(context, continuation) for context in CONTEXTS for continuation in (" sat", " ran home slowly.")]
    for context in ("the", "a cat", "dog ran", "on a", "Bird"):
        (greedy_text,) = run_requests(reference, "generate_until", [(bos_token + context, {"max_gen_toks": 2})])
        pairs.append((context, greedy_text))
    expected = run_requests(reference, "loglikelihood", [(bos_token + context, text) for context, text in pairs])
    actual = run_requests(backend, "loglikelihood", pairs)
    assert [value for value, _ in actual] == pytest.approx([value for value, _ in expected], abs=1e-3)
    assert [flag for _, flag in actual] == [flag for _, flag in expected]
    assert {flag for _, flag in actual} == {False, True}
    summary = backend.get_task_summaries()["task"]
    assert (summary["num_truncated_requests"], summary["num_exact_requests"]) == (2, len(pairs))


def test_empty_context_and_explicit_bos_match_the_hf_backend(backends):
    pairs = [("", "a dog"), (backends[0].tokenizer.bos_token + "the", " cat")]
    expected, actual = ([value for value, _ in run_requests(backend, "loglikelihood", pairs)] for backend in backends)
    assert actual == pytest.approx(expected, abs=1e-3)


def test_loglikelihood_rolling_matches_the_hf_backend(backends):
    texts = [("the cat sat.",), (LONG_TEXT,)]
    expected, actual = (run_requests(backend, "loglikelihood_rolling", texts) for backend in backends)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_generate_until_matches_the_hf_backend(backends):
    reference, backend = backends
    options = [{"until": ["a", "he"], "max_gen_toks": 20}, {"until": [], "max_gen_toks": 5, "do_sample": False}]
    requests = [(context, settings) for context in CONTEXTS for settings in options]
    bos_token = reference.tokenizer.bos_token
    expected = run_requests(reference, "generate_until", [(bos_token + text, settings) for text, settings in requests])
    assert run_requests(backend, "generate_until", requests) == expected
    assert backend.get_task_summaries()["task"]["num_truncated_requests"] == 2


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
@pytest.mark.parametrize("config_fields", [{}, {"block_size": 4}, {"records": True}])
def test_results_are_independent_of_batch_size_and_request_order(process, config_fields):
    model = build_text_model(process, **config_fields).double()
    requests = {
        "loglikelihood": [(context, text) for context in ["", *CONTEXTS] for text in (" a", " ran home", "")],
        "loglikelihood_rolling": [("a cat",), (LONG_TEXT[:150],), ("",)],
        "generate_until": [
            (context, {"until": ["."], "max_gen_toks": 8, "temperature": temperature})
            for context in CONTEXTS
            for temperature in (0, 1)
        ],
    }
    for request_type, arguments in requests.items():
        expected, actual = (
            run_requests(
                DiffusionHarnessLM(model, batch_size=size, num_samples=4, num_inference_steps=8),
                request_type,
                arguments[::step],
            )[::step]
            for size, step in ((2, 1), (16, -1))
        )
        if request_type == "generate_until":
            assert actual == expected
        else:
            torch.testing.assert_close(actual, expected)


def test_generation_stops_at_the_stop_string():
    model = build_text_model(block_size=2)
    forward_calls = []
    model.trunk.register_forward_hook(lambda *_: forward_calls.append(None))
    backend = DiffusionHarnessLM(model)
    (text,) = run_requests(backend, "generate_until", [("the", {"max_gen_toks": 40})])
    full_count = len(forward_calls)
    forward_calls.clear()
    assert run_requests(backend, "generate_until", [("the", {"max_gen_toks": 40, "until": text[0]})]) == [""]
    assert len(forward_calls) < full_count / 4


def test_repeated_request_gets_different_samples():
    (request,) = build_requests("generate_until", [("the", {"max_gen_toks": 12, "do_sample": True})])
    assert len(set(DiffusionHarnessLM(build_text_model()).generate_until([request] * 3))) == 3


def test_results_report_monte_carlo_error_and_unknown_tokens():
    backend = DiffusionHarnessLM(build_text_model())
    scores = run_requests(backend, "loglikelihood", [("the", " cat"), ("the ☃", " cat sat on a mat")])
    assert [result["log_prob"] for result in backend.results] == [value for value, _ in scores]
    assert backend.results[0]["stderr"] == 0 < backend.results[1]["stderr"]
    summary = backend.get_model_info()["diffusion_lm"]["task"]
    assert (summary["num_exact_requests"], summary["num_unknown_tokens"]) == (1, 1)


def test_mask_token_name_in_a_request_is_text():
    backend = DiffusionHarnessLM(build_text_model())
    assert len(backend.tok_encode(backend.tokenizer.mask_token)) == len(backend.tokenizer.mask_token)


def test_truncation_keeps_the_template_of_a_masked_backbone():
    model = hd.DiffusionLM.from_backbone(*build_backbone("bert"))
    inputs = []
    model.register_forward_pre_hook(lambda module, args: inputs.extend(args[:1]))
    run_requests(DiffusionHarnessLM(model, max_length=4), "loglikelihood", [("the cat sat on a", " mat")])
    assert model.tokenizer.decode(inputs[0][0]) == "[CLS] sat on a [MASK] [SEP]"


def test_chat_template_parses_only_its_own_special_tokens():
    backend = DiffusionHarnessLM(hd.DiffusionLM.from_backbone(*build_backbone("gpt2")))
    tokenizer = backend.tokenizer
    chat = [{"role": "user", "content": f"a {tokenizer.eos_token}"}]
    with pytest.raises(ValueError, match="no chat template"):
        backend.apply_chat_template(chat)
    name_without_template = backend.tokenizer_name
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
    token_ids = backend.tok_encode(backend.apply_chat_template(chat))
    assert tokenizer.decode(token_ids) == "a " + tokenizer.eos_token * 2
    assert token_ids.count(tokenizer.eos_token_id) == 1
    assert backend.tokenizer_name != name_without_template


def test_lora_adapter_gives_the_same_scores_as_an_object_and_by_name():
    build_backbone("llama", "llama")
    requests = [("the cat", " sat")]
    base_score = run_requests(DiffusionHarnessLM("llama"), "loglikelihood", requests)[0][0]
    adapted = hd.add_lora(hd.DiffusionLM.from_backbone("llama"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    adapted.save_pretrained("adapter")
    expected = run_requests(DiffusionHarnessLM(adapted), "loglikelihood", requests)[0][0]
    backend = get_model("diffusion-lm").create_from_arg_string("pretrained=llama,peft=adapter", {"batch_size": "auto"})
    assert run_requests(backend, "loglikelihood", requests)[0][0] == pytest.approx(expected, abs=1e-4)
    assert abs(expected - base_score) > 0.01


def test_registration_keeps_the_built_in_backends():
    assert get_model("hf") is HFLM


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_sample": 4}, "num_sample"),
        ({"gen_length": 4}, "max_new_tokens"),
        ({"num_samples": 2}, "num_samples"),
        ({"max_length": 64}, "max_length"),
        ({"peft": "adapter"}, "peft applies only"),
    ],
)
def test_backend_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        DiffusionHarnessLM(build_text_model(), **options)


@pytest.mark.parametrize(
    ("request_type", "arguments", "message"),
    [
        ("loglikelihood", ("the", "a" * 64), "continuation has 64 tokens"),
        ("generate_until", ("the", {"max_gen_toks": 63}), "max_gen_toks=63"),
        ("generate_until", ("the", {"num_beams": 4}), "num_beams"),
    ],
)
def test_backend_rejects_requests_that_it_cannot_serve(request_type, arguments, message):
    with pytest.raises(ValueError, match=message):
        run_requests(DiffusionHarnessLM(build_text_model()), request_type, [arguments])
