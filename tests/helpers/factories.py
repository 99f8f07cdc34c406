"""Factories for tiny models, tokenizers and data files."""

import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import hf_diffusion_lm as hd
from hf_diffusion_lm.generation.samplers import SAMPLERS
from hf_diffusion_lm.models.configuration import MODEL_SIZES
from hf_diffusion_lm.training import plan

ROOT = Path(__file__).parents[2]
QUICK_RUN_FLAGS = (
    *("--max_steps", "3", "--output_dir", "run", "--disable_tqdm"),
    *("--sample_steps", "0", "--save_strategy", "no"),
)
TINY_MODEL_SIZE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL_MODEL_FLAGS = ("--hidden_size", "16", "--num_hidden_layers", "1", "--num_attention_heads", "2")
WORDS = ("the", "cat", "dog", "sat", "ran", "on", "a", "mat", "Bird", "sang", "home", "slowly")
# Case name -> (process, options of `generate`).
SAMPLING_CASES = {name: ("absorbing", {"sampler": name}) for name in SAMPLERS} | {
    "threshold": ("absorbing", {"sampler": "threshold", "confidence_threshold": 0.4}),
    "entropy_bound": ("absorbing", {"sampler": "entropy_bound", "entropy_bound": 2, "confidence_by": "entropy"}),
    "margin": ("absorbing", {"sampler": "confidence", "confidence_by": "margin"}),
    "predictor_corrector": ("uniform", {"sampler": "predictor_corrector", "corrector_rate": 0.1}),
    "uniform": ("uniform", {}),
    "blocks": ("absorbing", {"block_length": 5}),
    "remask in blocks": ("absorbing", {"block_length": 5, "sampler": "remask"}),
    "uniform in blocks": ("uniform", {"block_length": 5}),
    "guided": ("absorbing", {"class_labels": 1, "guidance_scale": 2.0}),
    "tempered": ("absorbing", {"class_labels": 1, "guidance_scale": 2.0, "guidance_rule": "step"}),
    "uniform tempered": ("uniform", {"class_labels": 1, "guidance_scale": 2.0, "guidance_rule": "step"}),
}
_NATIVE_BLOCK_MODEL_FIELDS = {
    "absorbing": {},
    "uniform": {"process": "uniform", "num_classes": 2},
    "adaln": {"process": "uniform", "adaln_size": 8, "local_mixing": 3, "attention_interval": 2},
    "absolute_positions": {"absolute_positions": 20, "attention_interval": 2, "embedding_scale": 3.0},
}
BLOCK_MODEL_NAMES = [*_NATIVE_BLOCK_MODEL_FIELDS, "gpt2", "llama"]
_GROUPED_QUERY_FIELDS = {"num_key_value_heads": 1, "head_dim": 8}
_BACKBONE_FIELDS = {
    "distilbert": {"hidden_dim": 32},
    "modernbert": {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
    "gpt_neo": {"attention_types": [[["global"], 2]]},
    **dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "gemma2"), _GROUPED_QUERY_FIELDS),
}


def shrink_default_sizes(monkeypatch):
    """Make the preset "tiny" and every planned size `TINY_MODEL_SIZE`."""
    monkeypatch.setitem(MODEL_SIZES, "tiny", TINY_MODEL_SIZE)
    monkeypatch.setattr(plan, "NETWORK_SIZES", (plan.NetworkSize(**TINY_MODEL_SIZE),))


def make_sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, 7))) + "." for _ in range(count)]


def write_file(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def write_text_file(name="text.txt", count=100):
    return write_file(name, "\n".join(make_sentences(count)))


def write_jsonl_file(rows, name="rows.jsonl"):
    return write_file(name, "".join(json.dumps(row) + "\n" for row in rows))


def read_results(output_directory="run"):
    return json.loads(Path(output_directory, "all_results.json").read_text())


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_python(code, *arguments, **environment):
    """Run `code` in a subprocess and return its stdout."""
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def build_model(process="absorbing", **config_fields):
    """Build a seeded random model, with a head scaled up so that predictions depend strongly on the context."""
    default_fields = {
        "vocab_size": 12,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 32,
    }
    torch.manual_seed(1)
    model = hd.DiffusionLM(hd.DiffusionLMConfig(process=process, **default_fields | config_fields)).eval()
    with torch.no_grad():
        model.lm_head.weight *= 3
    return model


def get_special_token_ids(tokenizer, roles):
    return {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in roles}


def build_text_model(process="absorbing", **config_fields):
    """Build a random model with a character tokenizer."""
    tokenizer = hd.train_tokenizer("char", [*make_sentences(50), "[MASK*]<>\n:0123456789kpsu"])
    model = build_model(
        process,
        vocab_size=len(tokenizer),
        **get_special_token_ids(tokenizer, ("mask", "pad", "eos")),
        **{"max_position_embeddings": 64} | config_fields,
    )
    model.tokenizer = tokenizer
    return model


def build_pipeline(model, **options):
    return transformers.pipeline("discrete-diffusion-generation", model=model, **options)


def build_classifier(model, class_names=("a", "b", "c")):
    """Build a random classifier for `model`, with a head scaled up so that it depends strongly on each token."""
    classifier = hd.DiffusionClassifier.for_model(
        model, list(class_names), hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    classifier = classifier.to(model.dtype).eval()
    with torch.no_grad():
        classifier.score.weight *= 5
    return classifier


def record_forward_batch_sizes(model):
    """Return a list to which each later forward pass of the transformer appends its batch size."""
    batch_sizes = []
    model.trunk.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(inputs[0])))
    return batch_sizes


def record_forward_lengths(model):
    """Return a list to which each later forward pass of the transformer appends its input length."""
    lengths = []
    model.trunk.register_forward_hook(lambda module, inputs, output: lengths.append(inputs[0].shape[1]))
    return lengths


def build_wordpiece_tokenizer():
    """Build a BERT tokenizer, which normalizes case and whitespace."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", "##s", *(word.lower() for word in WORDS)]
    return transformers.BertTokenizer(vocab={token: token_id for token_id, token in enumerate(tokens)})


def build_bpe_tokenizer():
    """Build a GPT-2 tokenizer, which has one special token and neither a mask nor a padding token."""
    trained_tokenizer = hd.train_tokenizer("bpe", make_sentences(50), 290)
    bpe = json.loads(trained_tokenizer.backend_tokenizer.to_str())["model"]
    vocabulary = bpe["vocab"] | {"<|endoftext|>": len(bpe["vocab"])}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[tuple(pair) for pair in bpe["merges"]])


def build_backbone(model_type, save_directory=None, **config_fields):
    """Build a random masked or causal language model and its tokenizer, and optionally save both."""
    is_masked_lm = "bert" in model_type
    tokenizer = build_wordpiece_tokenizer() if is_masked_lm else build_bpe_tokenizer()
    default_fields = {
        "vocab_size": len(tokenizer),
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 48,
        "initializer_range": 0.2,
        **get_special_token_ids(tokenizer, ("pad", "bos", "eos")),
        **_BACKBONE_FIELDS.get(model_type, {}),
    }
    config = transformers.AutoConfig.for_model(model_type, **default_fields | config_fields)
    auto_class = transformers.AutoModelForMaskedLM if is_masked_lm else transformers.AutoModelForCausalLM
    model = auto_class.from_config(config)
    if save_directory is not None:
        model.save_pretrained(save_directory)
        tokenizer.save_pretrained(save_directory)
    return model.eval(), tokenizer


def build_block_model(name, block_size):
    """Build the float64 block diffusion model named in `BLOCK_MODEL_NAMES`, with a context of 32 tokens."""
    if name in _NATIVE_BLOCK_MODEL_FIELDS:
        return build_model(block_size=block_size, **_NATIVE_BLOCK_MODEL_FIELDS[name]).double()
    model = hd.DiffusionLM.from_backbone(*build_backbone(name), block_size=block_size, max_position_embeddings=32)
    torch.nn.init.normal_(model.trunk.block_start.weight, std=0.3)  # Its zero initialization would hide errors.
    return model.double()


def compute_loss_and_gradients(model, input_ids, **forward_options):
    """Return the loss on seeded noise, and each parameter's gradient by name. `labels` defaults to `input_ids`."""
    model.zero_grad()
    forward_options.setdefault("labels", input_ids)
    loss = model(input_ids, generator=torch.Generator().manual_seed(0), **forward_options).loss
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters()}


def compute_gradient(model, input_ids, attention_mask=None):
    """Return the gradient of the loss on seeded noise as one flat CPU tensor."""
    if attention_mask is not None:
        attention_mask = attention_mask.to(model.device)
    _, gradients = compute_loss_and_gradients(model, input_ids.to(model.device), attention_mask=attention_mask)
    return torch.cat([gradient.flatten() for gradient in gradients.values() if gradient is not None]).cpu()
