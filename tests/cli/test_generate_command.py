import json
import sys
from pathlib import Path

import pytest
import torch
from helpers.factories import build_backbone, build_pipeline, build_text_model, read_jsonl, write_file, write_jsonl_file
from PIL import Image

import hf_diffusion_lm as hd
from hf_diffusion_lm.cli import loading
from hf_diffusion_lm_cli import main

CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}:{% endfor %}"


@pytest.fixture(autouse=True)
def _save_model(_isolate_test):
    model = build_text_model(class_names=["a", "b"]).double()
    model.tokenizer.chat_template = CHAT_TEMPLATE
    model.save_pretrained("model")


def test_generate_writes_jsonl_incrementally_and_matches_pipeline(command, monkeypatch):
    prompts = ["the ", "a [MASK*3] sat", "the "]
    expected = build_pipeline("model")(prompts, seed=1, num_return_sequences=2)
    row_counts = []
    postprocess = hd.DiscreteDiffusionPipeline.postprocess

    def record_row_count(*arguments):
        row_counts.append(len(read_jsonl("out.jsonl")))
        return postprocess(*arguments)

    monkeypatch.setattr(hd.DiscreteDiffusionPipeline, "postprocess", record_row_count)
    flags = ["--prompt_file", write_file("prompts.txt", "\n".join(prompts)), "--output", "out.jsonl", "--seed", 1]
    assert command("generate", "model", *flags, "--num_return_sequences", 2, "--batch_size", 1) == ""
    rows = read_jsonl("out.jsonl")
    assert row_counts == [*range(6)]
    assert len(rows) == 6
    for row in rows:
        assert row["prompt"] == prompts[row["index"]]
        assert row["generated_text"] == expected[row["index"]][row["sample"]]["generated_text"]


@pytest.mark.parametrize(("flag", "name"), [("--output", "out.jsonl"), ("--trajectory", "out.html")])
def test_generate_does_not_overwrite_existing_file(command, flag, name):
    write_file(name, "mine")
    assert "never overwritten" in command("generate", "model", flag, name, fails=True)
    assert Path(name).read_text() == "mine"


def test_generate_with_invalid_option_leaves_no_output_file(command):
    assert "top_k" in command("generate", "model", "--output", "out.jsonl", "--top_k", -1, fails=True)
    assert not Path("out.jsonl").exists()


@pytest.mark.parametrize("flags", [(), ("--chat",)], ids=["plain", "chat"])
def test_prompt_file_of_chats_gives_one_reply_per_row_without_reference_answer(command, flags):
    question = [{"role": "user", "content": "the cat"}]
    history = [*question, {"role": "assistant", "content": "sat"}, {"role": "user", "content": "the dog"}]
    answer = {"role": "assistant", "content": "slowly"}
    path = write_jsonl_file({"messages": chat} for chat in ([*question, answer], [*history, answer], question))
    command("generate", "model", "--prompt_file", path, "--output", "out.jsonl", "--seed", 0, *flags)
    rows = sorted(read_jsonl("out.jsonl"), key=lambda row: row["index"])
    expected = build_pipeline("model")([question, history, question], seed=0, return_full_text=False)
    assert [row["prompt"] for row in rows] == [question, history, question]
    assert [row["generated_text"] for row in rows] == [output["generated_text"] for (output,) in expected]


def test_prompt_file_with_completions_sends_prompts_and_labels_only(command):
    rows = [{"prompt": "the", "completion": "slowly", "kind": "a"}, {"prompt": "a", "completion": "", "kind": "b"}]
    flags = ("--prompt_file", write_jsonl_file(rows), "--label_column", "kind", "--json", "--seed", 0)
    outputs = [json.loads(line) for line in command("generate", "model", *flags).splitlines()]
    assert [[output] for output in outputs] == build_pipeline("model")(["the", "a"], label=["a", "b"], seed=0)


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, "\ufffd[2J\ufffd\n"), (False, "\x1b[2J\r\n")])
def test_generate_replaces_control_characters_on_terminal_only(command, monkeypatch, is_terminal, expected):
    text = "\x1b[2J\r"
    tokenizer = hd.train_tokenizer("char", [text])
    config = hd.DiffusionLMConfig(
        vocab_size=len(tokenizer), mask_token_id=tokenizer.mask_token_id, hidden_size=16, num_attention_heads=2
    )
    model = hd.DiffusionLM(config)
    model.tokenizer = tokenizer
    model.save_pretrained("escapes")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    allowed_tokens = json.dumps({position: [character] for position, character in enumerate(text)})
    assert command("generate", "escapes", "--max_new_tokens", 5, "--allowed_tokens", allowed_tokens) == expected


def test_generate_with_watch_and_gif_prints_same_text(command, monkeypatch, capsys):
    flags = ["generate", "model", "--prompt", "the [MASK*6] sat", "--seed", "0", "--sampler", "confidence"]
    expected = command(*flags)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert main([*flags, "--watch", "--trajectory", "run.gif"]) == 0
    captured = capsys.readouterr()
    assert captured.out == expected
    assert "░" * 6 in captured.err
    assert "step 6" in captured.err
    with Image.open("run.gif") as image:
        assert image.n_frames == 8


def test_generate_applies_constraints_guidance_and_editing(command):
    flags = ("generate", "model", "--seed", 0, "--prompt")
    constraints = (
        "--allowed_tokens",
        '{"0": ["c"], "1": ["a"], "2": ["t"]}',
        "--stop_strings",
        "at",
        "--stop_strings",
        "zz",
    )
    guidance = ("--guidance_scale", 2, "--negative_prompt", "a", "--block_length", 8, "--sampler", "remask")
    assert command(*flags, "the ", *constraints, *guidance, "--remask_rate", 0.1) == "the cat\n"
    assert command(*flags, "the cat", "--strength", 0) == "the cat\n"
    assert command(*flags, "the cat", "--strength", 1) != "the cat\n"


def test_generate_with_cache_policy_matches_pipeline(command):
    options = {"cache_policy": "dual", "block_length": 4, "max_new_tokens": 12, "seed": 0}
    flags = [f"--{name}={value}" for name, value in options.items()]
    output = json.loads(command("generate", "model", "--prompt", "the ", "--json", *flags))
    assert [output] == build_pipeline("model")("the ", **options)


@pytest.mark.parametrize("flag", ["--load_in_4bit", "--load_in_8bit"])
def test_quantization_flags_load_quantized_layers_that_generate(flag, command):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    build_backbone("llama", "llama")
    model = loading.LoadingArguments(**{flag[2:]: True}).load_model("llama")
    layer_class = bitsandbytes.nn.Linear4bit if flag == "--load_in_4bit" else bitsandbytes.nn.Linear8bitLt
    assert any(isinstance(module, layer_class) for module in model.modules())
    assert command("generate", "llama", flag, "--prompt", "the", "--max_new_tokens", 4).startswith("the")


def test_loading_flags_reach_loader_and_compile(monkeypatch):
    model = build_text_model()
    calls = []
    monkeypatch.setattr(
        loading.DiffusionModelLoader, "from_pretrained", lambda _, **options: calls.append(options) or model
    )
    monkeypatch.setattr(model, "compile", lambda **options: calls.append(options))
    loading.LoadingArguments().load_model("model")
    loading.LoadingArguments(
        dtype="bfloat16", device_map="auto", mask_token_id=3, block_size=4, torch_compile=True
    ).load_model("model")
    explicit_options = {"dtype": torch.bfloat16, "device_map": "auto", "mask_token_id": 3, "block_size": 4}
    assert calls == [{"dtype": "auto"}, explicit_options, {"static_shapes": True}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("missing", "missing is not a local directory"),
        ("model --num_inference_steps 0", "num_inference_steps"),
        ("model --prompt ☃", "lacks '☃'"),
        ("model --allowed_tokens [1]", "must be JSON"),
        ("model --trajectory run.mp4", "Choose from: .html, .gif"),
        ("model --text_column text", "--text_column needs --prompt_file"),
        ("model --load_in_4bit --load_in_8bit", "not both"),
        ("model --device cpu --device_map auto", "not both"),
        ("model --device gpu", "--device 'gpu' cannot be used"),
        ("model --gen_length 8", "max_new_tokens"),
    ],
)
def test_generate_with_invalid_input_reports_cause(command, flags, message):
    assert message in command("generate", *flags.split(), fails=True)
