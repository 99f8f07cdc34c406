import hashlib
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import (
    build_backbone,
    build_pipeline,
    build_text_model,
    read_results,
    run_python,
    write_file,
    write_text_file,
)
from helpers.loopback_hub import READ_ONLY_NAMESPACE, TOKEN
from huggingface_hub import ModelCard

import hf_diffusion_lm as hd
from hf_diffusion_lm.hub import cards

TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json"}
MODEL_FILES = {"README.md", "config.json", "generation_config.json", "model.safetensors", "modeling_diffusion_lm.py"}
EXPECTED_FILES = MODEL_FILES | TOKENIZER_FILES


def get_readme(hub, repo_id):
    return hub.repos[repo_id]["main"]["README.md"].decode()


def build_model_without_tokenizer():
    model = build_text_model()
    model.tokenizer = None
    return model


def test_pushed_model_runs_card_snippet_in_new_process(hub, train, tmp_path):
    flags = ("--push_to_hub", "--hub_model_id", "org/mdlm-owt", "--hub_token", TOKEN, "--save_strategy", "steps")
    train("--train_file", tmp_path / write_text_file(), "--output_dir", tmp_path / "run", *flags)
    files = hub.repos["org/mdlm-owt"]["main"]
    assert files.keys() == EXPECTED_FILES
    assert not any(secret.encode() in content for content in files.values() for secret in (TOKEN, str(tmp_path)))
    assert not any(TOKEN.encode() in path.read_bytes() for path in Path("run").rglob("*.*") if path.is_file())

    card = ModelCard(files["README.md"].decode())
    metrics = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert metrics == pytest.approx({name: read_results()[f"eval_{name}"] for name in metrics}, abs=1e-5)
    assert {"nelbo", "nelbo_stderr"} <= metrics.keys()
    snippet = re.search("```python\n(.*?)```", card.text, re.S)[1]
    code = """
import json, torch
model = transformers.AutoModel.from_pretrained("org/mdlm-owt")
print(json.dumps(model(torch.arange(8)[None]).logits.tolist()))
"""
    output = run_python(snippet + code, HF_HOME=str(tmp_path / "empty"), HF_TOKEN="")
    sample, _, logits = output[:-1].rpartition("\n")
    pipe = build_pipeline("run")
    assert sample == pipe(seed=0)[0]["generated_text"]
    assert json.loads(logits) == pipe.model.cpu()(torch.arange(8)[None]).logits.tolist()


@pytest.mark.parametrize("flags", [(), ("--use_peft",)], ids=["full", "lora"])
def test_pushed_fine_tuned_model_has_no_local_path(hub, train, tmp_path, flags):
    build_backbone("gpt2", tmp_path / "source")
    flags += (
        "--push_to_hub",
        "--hub_model_id",
        "org/tuned",
        "--hub_strategy",
        "every_save",
        "--save_strategy",
        "steps",
    )
    train("--model_name_or_path", tmp_path / "source", "--train_file", write_text_file(), *flags)
    files = hub.repos["org/tuned"]["main"]
    assert files.keys() == EXPECTED_FILES
    assert not any(str(tmp_path).encode() in content for content in files.values())


@pytest.mark.parametrize("entry_point", ["model", "trainer", "command"])
def test_push_to_private_branch_uploads_only_model_files(hub, command, entry_point):
    model = build_text_model("uniform")
    repo_id = f"org/{entry_point}"
    if entry_point == "model":
        model.push_to_hub(repo_id, private=True, revision="v2")
    elif entry_point == "trainer":
        hub_options = {"hub_model_id": repo_id, "hub_private_repo": True, "hub_revision": "v2"}
        args = hd.DiffusionTrainingArguments("run", max_steps=2, push_to_hub=True, sample_steps=0, **hub_options)
        trainer = hd.DiffusionTrainer(model, args, train_dataset=[{"input_ids": [1, 2, 3]}])
        trainer.train()
        trainer.push_to_hub()
    else:
        model.save_pretrained("saved")
        for name in ("data.csv", "optimizer.pt", "vocab.txt"):
            write_file(f"saved/{name}", "private")
        command("push", "saved", repo_id, "--private", "--revision", "v2")
    assert repo_id in hub.private
    assert not hub.repos[repo_id]["main"]
    assert hub.repos[repo_id]["v2"].keys() == EXPECTED_FILES
    assert build_pipeline(repo_id, revision="v2")(seed=0) == build_pipeline(model.eval())(seed=0)


def test_push_includes_rate_matrix(hub):
    config = build_text_model().config
    rate_matrix = hd.gaussian_rates(config.vocab_size, excluded=[config.mask_token_id])
    model = build_text_model("matrix", rate_matrix=rate_matrix)
    model.push_to_hub("org/matrix")
    assert torch.equal(transformers.AutoModel.from_pretrained("org/matrix").generate(seed=0), model.generate(seed=0))


def test_push_uploads_edited_card_and_never_replaces_it_with_generated_one(hub, command):
    model = build_text_model()
    model.save_pretrained("saved")
    edited_card = model.model_card("saved").replace("## Limitations", "## Thanks\n\n## Limitations")
    write_file("saved/README.md", edited_card)
    command("push", "saved", "org/edited")
    transformers.AutoModel.from_pretrained("saved").push_to_hub("org/copy")
    build_text_model().push_to_hub("org/edited")
    assert get_readme(hub, "org/edited") == edited_card
    assert get_readme(hub, "org/copy") == edited_card


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_push_does_not_upload_user_readme(hub, command, encoding):
    build_text_model().save_pretrained("saved")
    write_file("saved/README.md", "The client is ACME café.".encode(encoding))
    command("push", "saved", "org/command")
    transformers.AutoModel.from_pretrained("saved").push_to_hub("org/model")
    assert cards.is_generated(get_readme(hub, "org/command"))
    assert cards.is_generated(get_readme(hub, "org/model"))


def test_train_with_user_readme_in_output_directory_pushes_generated_card(hub, train):
    write_file("run/README.md", "The client is ACME.")
    train("--train_file", write_text_file(), "--push_to_hub", "--hub_model_id", "org/model")
    assert cards.is_generated(get_readme(hub, "org/model"))
    assert "## Results" in get_readme(hub, "org/model")
    assert Path("run/README.md").read_text() == "The client is ACME."


def test_push_with_upload_readme_uploads_user_readme_if_utf8(hub, command):
    build_text_model().save_pretrained("saved")
    assert "README.md does not exist" in command("push", "saved", "org/model", "--upload_readme", fails=True)
    write_file("saved/README.md", "café".encode("cp1252"))
    assert "README.md is not UTF-8" in command("push", "saved", "org/model", "--upload_readme", fails=True)
    write_file("saved/README.md", "café")
    command("push", "saved", "org/model", "--upload_readme")
    assert get_readme(hub, "org/model") == "café"


def test_push_does_not_upload_samples_in_legacy_card(hub, command):
    build_text_model().save_pretrained("saved")
    text = "---\nlibrary_name: transformers\n---\n\n## Samples\n\nAnn phone 555\n\n"
    checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
    marker = f"<!-- Written by hf_diffusion_lm, which replaces this card unless it has been edited. {checksum} -->\n"
    write_file("saved/README.md", text + marker)
    command("push", "saved", "org/model")
    assert "Ann phone" not in get_readme(hub, "org/model")


def test_push_replaces_license_only_readme_and_keeps_its_metadata(hub):
    hub.repos["org/model"] = {"main": {"README.md": b"---\r\nlicense: mit\r\ntags: [chemistry]\r\n---\r\n"}}
    for process in ("absorbing", "uniform"):
        build_text_model(process).push_to_hub("org/model")
        card = ModelCard(get_readme(hub, "org/model"))
        assert "## Usage" in card.text
        assert card.data.license == "mit"
        assert card.data.tags == ["discrete-diffusion", "hf_diffusion_lm", f"{process}-noise", "chemistry"]


@pytest.mark.parametrize("readme", [b"---\nlicense: mit\n---\nMy text.\n", b"caf\xe9", b"---\n: [\n---\n"])
def test_push_keeps_remote_readme_that_has_text(hub, readme):
    hub.repos["org/model"] = {"main": {"README.md": readme}}
    build_text_model().push_to_hub("org/model")
    assert hub.repos["org/model"]["main"]["README.md"] == readme


def test_push_deletes_stale_files_of_previous_model(hub):
    stale_names = ("vocab.txt", "chat_template.jinja", "process.safetensors", "additional_chat_templates/tool.jinja")
    hub.repos["org/model"] = {"main": dict.fromkeys([*stale_names, "notes.txt", "onnx/config.json"], b"old")}
    build_text_model().push_to_hub("org/model")
    assert hub.repos["org/model"]["main"].keys() == EXPECTED_FILES | {"notes.txt", "onnx/config.json"}
    build_model_without_tokenizer().push_to_hub("org/model")
    assert hub.repos["org/model"]["main"].keys() == MODEL_FILES | {"notes.txt", "onnx/config.json"}


def test_push_keeps_tokenizer_that_was_pushed_before_any_model(hub):
    build_text_model().tokenizer.save_pretrained("tokenizer")
    hub.publish("org/model", Path("tokenizer"))
    build_model_without_tokenizer().push_to_hub("org/model")
    assert hub.repos["org/model"]["main"].keys() == EXPECTED_FILES


@pytest.mark.parametrize("flags", [(), ("--revision", "v2")], ids=["main", "branch"])
def test_push_with_create_pr_needs_no_write_access(hub, command, flags):
    repo_id = f"{READ_ONLY_NAMESPACE}/model"
    hub.repos[repo_id] = {"main": {}, "v2": {}}
    build_text_model().save_pretrained("saved")
    assert f"refused {repo_id}" in command("push", "saved", repo_id, *flags, fails=True)
    assert "/discussions/1" in command("push", "saved", repo_id, "--create_pr", *flags)
    assert hub.repos[repo_id]["refs/pr/1"].keys() == EXPECTED_FILES
    assert not hub.repos[repo_id]["main"]


def test_train_checks_push_permission_before_training(hub, train, monkeypatch):
    flags = ("--train_file", write_text_file(), "--push_to_hub", "--hub_model_id")
    assert f"refused {READ_ONLY_NAMESPACE}/model" in train(*flags, f"{READ_ONLY_NAMESPACE}/model", fails=True)
    build_text_model().push_to_hub("org/public")
    assert "is public" in train(*flags, "org/public", "--hub_private_repo", fails=True)
    monkeypatch.delenv("HF_TOKEN")
    assert "needs a Hub token" in train(*flags, "org/model", fails=True)
    assert not list(Path().glob("run/*"))


def test_train_with_failed_push_keeps_model_and_prints_retry_command(hub, train, command):
    hub.refuse_commits.add("org/late")
    flags = ("--output_dir", "my run", "--push_to_hub", "--hub_model_id", "org/late")
    error = train("--train_file", write_text_file(), *flags, fails=True)
    hub.refuse_commits.clear()
    command(*shlex.split(error.splitlines()[-1])[1:])
    assert build_pipeline("org/late")(seed=0) == build_pipeline("my run")(seed=0)
