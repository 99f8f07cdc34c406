"""Loading checkpoints in the layouts of the published MDLM, UDLM and BD3-LM models."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import build_pipeline, write_file
from helpers.published_checkpoints import compute_published_logits, write_published_checkpoint
from torch.testing import assert_close


@pytest.mark.parametrize("auto_class", [transformers.AutoModel, transformers.AutoModelForMaskedLM])
@pytest.mark.parametrize(("model_type", "num_classes"), [("mdlm", 0), ("udlm", 0), ("udlm", 2), ("bd3lm", 0)])
def test_published_layout_gives_reference_logits_before_and_after_saving(auto_class, model_type, num_classes):
    weights = write_published_checkpoint("published", model_type, num_classes=num_classes)
    input_ids = torch.randint(23, (3, 16))
    timesteps = torch.rand(3)
    class_labels = torch.arange(3) if num_classes else None
    is_uniform = model_type == "udlm"
    block_size = 4 if model_type == "bd3lm" else 16
    expected = compute_published_logits(weights, input_ids, timesteps * is_uniform, class_labels, block_size)

    model = auto_class.from_pretrained("published")
    assert model.config.process == ("uniform" if is_uniform else "absorbing")
    assert model.config.mask_token_id == (None if is_uniform else 22)
    model.save_pretrained("saved")
    for loaded_model in (model, auto_class.from_pretrained("saved")):
        logits = loaded_model(input_ids, timesteps=timesteps, class_labels=class_labels).logits
        assert_close(logits, expected, rtol=0, atol=1e-4)


def test_udlm_qm9_loads_its_vocabulary_without_remote_code(hub):
    write_published_checkpoint("published", "udlm", 40)
    atoms = [*"CNOFcno()=#-123456789", *(f"[{atom}H{count}+]" for atom in "CN" for count in range(7))]
    write_file("tokenizer/vocab.json", json.dumps({atom: token_id for token_id, atom in enumerate(atoms)}))
    hub.publish("kuleshov-group/udlm-qm9", Path("published"))
    hub.publish("yairschiff/qm9-tokenizer", Path("tokenizer"))
    pipe = build_pipeline("kuleshov-group/udlm-qm9")
    assert pipe.tokenizer("CN[NH3+]", add_special_tokens=False)["input_ids"] == [5, 6, 5 + atoms.index("[NH3+]")]
    assert pipe("C[MASK*3]O", seed=0)[0]["generated_text"].endswith("O")
