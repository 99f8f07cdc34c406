"""`transformers serve` and `transformers chat`, on loopback."""

import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest
import torch
import transformers
from helpers.factories import ROOT, build_pipeline, build_text_model, find_free_port, record_forward_batch_sizes

# The OpenAI client marks /v1/completions as deprecated.
pytestmark = [pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
TRANSFORMERS_EXECUTABLE = str(Path(sys.executable).with_name("transformers"))
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{{ separator or eos_token }}{% endfor %}"
CHAT = [{"role": "user", "content": "the [MASK] <mask> <eos> <pad> cat"}]
STREAM_MODES = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def save_model(directory, **config_fields):
    model = build_text_model(**config_fields)
    model.tokenizer.chat_template = CHAT_TEMPLATE
    model.generation_config.suppress_tokens = [model.config.eos_token_id]
    model.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def block_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("blocks"), block_size=4)


@pytest.fixture(scope="module")
def client():
    pytest.importorskip("transformers", "5.27")  # Earlier servers load only transformers' own models.
    port = find_free_port()
    flags = ["--trust-remote-code", "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    with subprocess.Popen([TRANSFORMERS_EXECUTABLE, "serve", *flags]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
        finally:
            process.terminate()


def request_completion(client, stream, **options):
    """Return the text and the finish reason."""
    response = client.completions.create(stream=stream, **options)
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    return "".join(choice.text for choice in choices), choices[-1].finish_reason


def generate_reference(model_directory, prompt, **options):
    torch.manual_seed(0)
    return build_pipeline(model_directory)(prompt, return_full_text=False, infill=False, **options)[0]["generated_text"]


@pytest.mark.parametrize("constraint", [{"regex": "[1-9][0-9]{2}"}, {"json_schema": {"enum": [123, 456]}}])
def test_chat_completion_follows_the_constraint_of_the_request(client, block_model, constraint):
    extra_body = {"generation_config": json.dumps(constraint)}
    response = client.chat.completions.create(model=block_model, messages=CHAT, max_tokens=8, extra_body=extra_body)
    assert re.fullmatch("[1-9][0-9]{2}", response.choices[0].message.content)


def test_chat_completion_matches_pipeline(client, block_model):
    expected = generate_reference(block_model, CHAT, max_new_tokens=90, temperature=0, sampler="confidence")
    options = {"model": block_model, "messages": CHAT, "max_tokens": 90, "temperature": 0}
    options["extra_body"] = {"generation_config": '{"sampler": "confidence"}'}
    response = client.chat.completions.create(frequency_penalty=0, **options)
    assert response.choices[0].message.content == expected
    assert response.usage.completion_tokens == 90
    deltas = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(stream=True, **options)]
    assert "".join(deltas) == expected
    assert len(deltas) > 10


def test_seeded_completion_is_reproducible(client, block_model):
    options = {"model": block_model, "prompt": "the", "max_tokens": 30}
    texts = [request_completion(client, False, seed=seed, **options)[0] for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]


def test_special_token_names_in_requests_are_text(client, block_model):
    text = CHAT[0]["content"]
    options = {"model": block_model, "max_tokens": 1}
    assert client.completions.create(prompt=text, **options).usage.prompt_tokens == len(text)
    assert client.chat.completions.create(messages=CHAT, **options).usage.prompt_tokens == len(text) + 1


def test_chat_template_kwargs_reach_template(client, block_model):
    extra_body = {"chat_template_kwargs": {"separator": "::::"}}
    response = client.chat.completions.create(model=block_model, messages=CHAT, max_tokens=1, extra_body=extra_body)
    assert response.usage.prompt_tokens == len(CHAT[0]["content"]) + 4


def test_block_model_accepts_prompt_longer_than_context(client, block_model):
    prompt = "the cat sat. " * 20
    extra_body = {"generation_config": '{"sampler": "confidence"}'}
    response = client.completions.create(
        model=block_model, prompt=prompt, max_tokens=8, temperature=0, extra_body=extra_body
    )
    expected = generate_reference(block_model, prompt, max_new_tokens=8, temperature=0, sampler="confidence")
    assert response.choices[0].text == expected
    assert response.usage.prompt_tokens == len(prompt)


@STREAM_MODES
def test_finish_reason_distinguishes_stop_string_from_max_tokens(client, block_model, stream):
    options = {"model": block_model, "prompt": "the", "max_tokens": 40, "seed": 0}
    text, finish_reason = request_completion(client, stream, **options)
    assert (len(text), finish_reason) == (40, "length")
    stop = text[5:8]
    assert request_completion(client, stream, stop=stop, **options) == (text[: text.index(stop) + 3], "stop")


def test_full_attention_model_reports_length_at_end_of_context(client, tmp_path):
    options = {"model": save_model(tmp_path / "model"), "prompt": "the "}
    for stream in (False, True):
        text, finish_reason = request_completion(client, stream, **options)
        assert (len(text), finish_reason) == (60, "length")
    assert client.completions.create(max_tokens=100, **options).usage.completion_tokens == 60
    with pytest.raises(openai.BadRequestError) as error:
        client.completions.create(**options | {"prompt": "a" * 64})
    assert "at most 64" in error.value.response.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequency_penalty": 1}, "frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"messages": [{"role": "user", "content": "☃"}]}, "lacks"),
        ({"extra_body": {"generation_config": '{"gen_length": 3}'}}, "max_new_tokens"),
    ],
)
def test_unsupported_chat_request_is_refused(client, block_model, options, message):
    with pytest.raises(openai.BadRequestError) as error:
        client.chat.completions.create(**{"model": block_model, "messages": CHAT} | options)
    assert message in error.value.response.text


def test_parameters_that_server_drops_are_ignored_as_documented(client, block_model):
    options = {"model": block_model, "prompt": "the", "max_tokens": 8, "seed": 0}
    response = client.completions.create(n=2, presence_penalty=1, logit_bias={"1": 100}, **options)
    assert [choice.text for choice in response.choices] == [request_completion(client, False, **options)[0]]


@STREAM_MODES
def test_client_disconnect_stops_generation(client, block_model, stream):
    # The server runs one request at a time, so the last request is answered only if this one stops.
    options = {"model": block_model, "messages": CHAT, "max_tokens": 1_000_000}
    if stream:
        with client.chat.completions.create(stream=True, **options) as chunks:
            next(chunks)
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(timeout=1, **options)
    assert client.completions.create(model=block_model, prompt="a", max_tokens=3).usage.completion_tokens == 3


def test_docs_snippet_prints_completion(client, block_model, capsys):
    (code,) = re.findall("```py\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)
    exec(code.replace("http://localhost:8000/v1", str(client.base_url)).replace("runs/blocks", block_model), {})
    assert len(capsys.readouterr().out) == 64


def test_transformers_chat_gets_reply(client, block_model):
    arguments = ["chat", block_model, str(client.base_url).rstrip("/"), "max_new_tokens=20", "do_sample=False"]
    process = subprocess.run(
        [TRANSFORMERS_EXECUTABLE, *arguments], input="the cat\nn\n!exit\n", capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    assert "20 tokens" in process.stdout


@pytest.mark.parametrize("config_fields", [{"process": "uniform"}, {"records": True}], ids=str)
def test_served_model_caps_length_and_stops_at_next_step(config_fields):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model("model", **config_fields))
    input_ids = model.tokenizer("the ", return_tensors="pt").input_ids
    assert model.generate(input_ids, max_new_tokens=1024, do_sample=True).shape == (1, 64)
    batch_sizes = record_forward_batch_sizes(model)
    output_ids = model.generate(
        input_ids, stopping_criteria=[lambda ids, scores: torch.tensor([len(batch_sizes) == 2])]
    )
    assert len(batch_sizes) == 2
    assert model.config.mask_token_id not in output_ids


def test_served_model_refuses_logits_and_loss_but_returns_hidden_states():
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model("model"))
    input_ids = torch.tensor([[1, 2]])
    for options in ({}, {"labels": input_ids}):
        with pytest.raises(ValueError, match="no next-token logits"):
            model(input_ids, **options)
    assert model(input_ids, output_logits=False).last_hidden_state.shape == (1, 2, model.config.hidden_size)
