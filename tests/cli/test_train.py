"""`diffusion-lm train`."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers.factories import (
    QUICK_RUN_FLAGS,
    ROOT,
    SMALL_MODEL_FLAGS,
    build_backbone,
    build_pipeline,
    build_text_model,
    make_sentences,
    read_results,
    write_file,
    write_jsonl_file,
    write_text_file,
)
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import hf_diffusion_lm as hd

LEARNING_FLAGS = ("--max_steps", 150, "--hidden_size", 32, "--per_device_train_batch_size", 32, "--bf16", "false")


def test_accelerate_launch_trains_on_built_in_text_offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = [sys.executable, "-m", "accelerate.commands.launch", ROOT / "training/train.py"]
    arguments += [*SMALL_MODEL_FLAGS, "--max_minutes", "0.02", "--use_cpu"]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for expected in ("pydoc_data.topics", "Sample at step", "Held-out bound", "Sample: "):
        assert expected in process.stdout
    directory = re.search(r"diffusion-lm generate (\S+)\n$", process.stdout)[1]
    expected_keys = {"eval_nelbo", "eval_nelbo_stderr", "eval_perplexity", "eval_bits_per_byte"}
    assert expected_keys <= read_results(directory).keys()
    pipe = build_pipeline(directory)
    assert pipe.model.generate().shape == (1, 128)
    assert len(pipe()[0]["generated_text"]) > 256  # a BPE token has several characters


@pytest.mark.parametrize(
    "flags",
    [
        "--process uniform --tokenizer_name bpe --bpe_vocab_size 300 --noise_schedule cosine",
        "--process marginal --noise_schedule mutual_information",
        "--matrix gaussian --bandwidth 2 --num_train_timesteps 10 --auxiliary_loss_weight 0.01",
        "--matrix mask_uniform --noise_schedule mutual_information",
        "--matrix neighbors --embeddings_from first",
        "--matrix custom.safetensors",
        "--training_loss score_entropy",
    ],
)
def test_each_process_trains_saves_evaluates_and_generates(train, command, flags):
    validation_file = write_file("held_out.txt", "the cat sat.\n" * 9)
    data_flags = ("--train_file", write_text_file(), "--validation_file", validation_file, "--max_seq_length", 32)
    if "first" in flags or "custom" in flags:
        train(*data_flags, "--output_dir", "first")
        vocab_size = hd.DiffusionLMConfig.from_pretrained("first").vocab_size
        matrix = 0.5 * torch.eye(vocab_size) + 0.5 / vocab_size
        save_file({"transition_matrices": matrix.repeat(4, 1, 1)}, "custom.safetensors")
    train(*data_flags, *flags.split())
    output = command("evaluate", "run", "--data", validation_file, "--json", "--seed", 42, "--num_samples", 4)
    for name in ("nelbo", "perplexity", "bits_per_byte", "num_tokens"):
        assert json.loads(output)[name] == pytest.approx(read_results()[f"eval_{name}"], rel=1e-4)
    assert re.fullmatch("the.+ sat\n", command("generate", "run", "--prompt", "the[MASK*3] sat"), re.S)


def test_flags_accept_registered_process_schedule_loss_and_network(train):
    loss_scales = []

    @hd.register_noise_schedule("train_test_sine")
    def compute_sine_level(t):
        return torch.sin(torch.pi / 2 * t)

    @hd.register_process("train_test_zipf")
    def build_zipf_process(config, excluded_token_ids):
        prior = 1 / torch.arange(1, config.vocab_size + 1, dtype=torch.float64, device=excluded_token_ids.device)
        prior[excluded_token_ids] = 0
        return hd.InterpolatingProcess(prior / prior.sum(), excluded_token_ids)

    @hd.register_loss("train_test_scaled")
    class ScaledLoss(hd.DiffusionLoss):
        def __call__(self, logits, targets):
            loss_scales.append(self.config.extension_options["scale"])
            return loss_scales[-1] * torch.nn.functional.cross_entropy(logits, targets.clean_ids, reduction="none")

    @hd.register_network("train_test_linear")
    class LinearNetwork(torch.nn.Linear):
        def __init__(self, config):
            super().__init__(config.hidden_size, config.hidden_size)

        def forward(self, inputs_embeds, attention_mask):
            return super().forward(inputs_embeds)

    names = {"noise_schedule": "sine", "process": "zipf", "training_loss": "scaled", "network": "linear"}
    flags = [f"--{field}=train_test_{name}" for field, name in names.items()]
    train("--train_file", write_text_file(), *flags, "--extension_options", '{"scale": 2}')
    config = hd.DiffusionLM.from_pretrained("run").config
    assert {field: getattr(config, field).removeprefix("train_test_") for field in names} == names
    assert set(loss_scales) == {2}
    assert math.isfinite(read_results()["eval_nelbo"])


def test_marginal_prior_matches_token_frequencies(train):
    train("--train_file", write_file("a.txt", "aaab" * 2000), "--process", "marginal")
    assert hd.DiffusionLMConfig.from_pretrained("run").prior[:2] == pytest.approx([0.75, 0.25], abs=0.01)


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_labelled_records_are_learned_and_bound_is_marked_conditional(train, process):
    rows = [{"text": "ab", "kind": "short"}, {"text": "cdcdcd", "kind": "long"}]
    validation_file = write_jsonl_file([{"text": "abc", "kind": "short"}], "held_out.jsonl")
    flags = ("--validation_file", validation_file, "--label_column", "kind", "--process", process)
    output = train("--train_file", write_jsonl_file(rows * 50), *flags, *LEARNING_FLAGS)
    assert "given the class label" in output
    assert read_results()["eval_is_label_conditional"]
    pipe = build_pipeline("run", num_return_sequences=20, seed=0, num_inference_steps=32)
    for row in rows:
        assert pipe(label=row["kind"]).count({"generated_text": row["text"]}) >= 16
        assert {"generated_text": row["text"]} in pipe()


def test_chat_model_answers_and_stops_for_any_max_new_tokens(train, command):
    def build_chat(question, answer):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    chats = [build_chat("a", "yes"), build_chat("b", "no")]
    validation_file = write_jsonl_file([build_chat("c", "no")], "held_out.jsonl")
    flags = ("--validation_file", validation_file, *LEARNING_FLAGS, "--num_hidden_layers", 2)
    train("--train_file", write_jsonl_file(chats * 50), *flags)
    pipe = build_pipeline("run", temperature=0, seed=0)
    for max_new_tokens in (None, 4, 16):
        outputs = pipe([chat["messages"][:1] for chat in chats], max_new_tokens=max_new_tokens)
        assert [output["generated_text"] for (output,) in outputs] == [chat["messages"] for chat in chats]
    assert command("generate", "run", "--chat", "--prompt", "b", "--temperature", 0) == "no\n"


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_resuming_in_later_epoch_continues_data_order(train, streaming):
    flags = ("--train_file", write_text_file(count=200), "--streaming", streaming, "--max_seq_length", 32)
    flags += ("--max_steps", 14, "--per_device_train_batch_size", 16, "--save_strategy", "steps", "--save_steps", 11)
    train(*flags)
    train(*flags, "--output_dir", "resumed", "--resume_from_checkpoint", "run/checkpoint-11")
    assert_close(load_file("resumed/model.safetensors"), load_file("run/model.safetensors"), rtol=0, atol=0)


def test_validation_split_is_independent_of_seed_and_matches_prepare_data(train, monkeypatch):
    validation_sets = []
    evaluate = hd.DiffusionTrainer.evaluate

    def record_validation_set(trainer):
        validation_sets.append(trainer.eval_dataset)
        return evaluate(trainer)

    monkeypatch.setattr(hd.DiffusionTrainer, "evaluate", record_validation_set)
    path = write_jsonl_file({"text": text} for text in make_sentences(50))
    train("--train_file", path)
    train("--train_file", path, "--seed", 1, "--data_seed", 2, "--output_dir", "other")
    assert validation_sets == [hd.prepare_data(hd.DataArguments(train_file=path)).validation] * 2


def test_unknown_validation_tokens_are_counted_and_result_is_not_called_bound(train):
    train("--train_file", write_text_file(), "--output_dir", "base")
    validation_file = write_file("held_out.txt", "the cat sat on a mat. " * 9 + "☃")
    output = train("--model_name_or_path", "base", "--train_file", "text.txt", "--validation_file", validation_file)
    assert "not a bound: 1 unknown tokens" in output
    assert "Held-out bound" not in output
    assert read_results()["eval_num_unknown_tokens"] == 1


def test_fine_tuning_on_short_sequences_keeps_context_length(train):
    build_backbone("llama", "base")
    train("--model_name_or_path", "base", "--train_file", write_text_file(), "--max_seq_length", 8)
    model = hd.DiffusionLM.from_pretrained("run")
    assert (model.config.max_position_embeddings, model.config.sequence_length) == (48, 8)
    assert model.generate(torch.full((1, 30), 5), max_new_tokens=4).shape == (1, 34)


def test_fine_tuning_keeps_saved_sampler_and_eos_ids_but_not_length(train):
    model = build_text_model()
    eos_token_ids = [model.config.eos_token_id, 5]
    options = {"sampler": "confidence", "temperature": 0.2, "eos_token_id": eos_token_ids}
    model.generation_config = model.generation_config.overridden(**options, max_new_tokens=3)
    model.save_pretrained("base")
    train("--model_name_or_path", "base", "--train_file", write_text_file())
    generation_config = hd.DiffusionLM.from_pretrained("run").generation_config
    assert generation_config.to_diff_dict([*options, "max_new_tokens"]) == options


def test_dtype_flag_sets_dtype_of_saved_weights(train):
    build_backbone("llama", "base")
    train("--model_name_or_path", "base", "--train_file", write_text_file(), "--dtype", "bfloat16")
    assert {value.dtype for value in load_file("run/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("recipe", sorted((ROOT / "training").glob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_recipe_runs_on_substitute_data(hub, recipe, process, command):
    for repo_id, model_type in (("openai-community/gpt2", "gpt2"), ("google-bert/bert-base-uncased", "bert")):
        build_backbone(model_type)[1].save_pretrained(model_type)
        hub.publish(repo_id, Path(model_type))
    path = write_jsonl_file({"text": text, "canonical_smiles": text} for text in make_sentences(100))
    flags = ("--train_file", path, "--validation_fraction", 0.1, "--process", process, "--max_seq_length", 48)
    flags += ("--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2)
    command("train", recipe, *flags, *QUICK_RUN_FLAGS, *SMALL_MODEL_FLAGS)
    assert math.isfinite(read_results()["eval_nelbo"])
    config = hd.DiffusionLMConfig.from_pretrained("run")
    assert config.process == process
    if recipe.stem == "lm1b":  # [CLS] sentence [SEP] [PAD]...
        assert (config.records, config.prefix_token_ids, config.record_padding_token_id) == (True, [2], 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train_file missing.txt", "missing.txt"),
        ("--train_file empty.txt", "empty.txt is empty"),
        ("--max_minuts 1", "Did you mean '--max_minutes'"),
        ("--max_steps 0", "max_steps must be"),
        ("--process unifrom", "Did you mean 'uniform'"),
        ("--use_peft", "goes with --model_name_or_path"),
        ("--model_name_or_path base --load_in_4bit", "goes with --use_peft"),
        ("--train_file text.txt --extension_options [1]", "JSON object"),
        ("--train_file text.txt --text_column body", "plain text"),
        ("--train_file text.txt --output_dir occupied", "already holds a run"),
        ("--train_file text.txt --output_dir project", "would replace: eval_results.json"),
        ("--train_file text.txt --resume_from_checkpoint missing", "does not exist"),
    ],
)
def test_invalid_input_fails_with_cause(train, flags, message):
    write_text_file()
    write_file("empty.txt", "")
    write_file("occupied/config.json", "{}")
    write_file("project/eval_results.json", "{}")
    assert message in train(*flags.split(), fails=True)


def test_misspelled_recipe_option_suggests_flag(command):
    assert "Did you mean '--process'" in command("train", write_file("recipe.yaml", "proces: uniform"), fails=True)
