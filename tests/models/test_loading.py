"""`save_pretrained` and `from_pretrained`."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers.exact_reference import PROCESSES, build_tiny_model
from helpers.factories import build_model, build_pipeline, build_text_model, run_python
from safetensors.torch import load_file, save_file

import hf_diffusion_lm as hd

CONFIG_PATH = Path("saved/config.json")
WEIGHTS_PATH = Path("saved/model.safetensors")
LOAD_WITHOUT_IMPORT = """
import json, sys, transformers
pipe = transformers.pipeline("discrete-diffusion-generation", model="resaved", trust_remote_code=True)
model = transformers.AutoModel.from_pretrained("resaved", trust_remote_code=True)
print(json.dumps([pipe(seed=0), model.generate(seed=0).tolist(), sorted({"datasets", "evaluate"} & {*sys.modules})]))
"""


@pytest.mark.parametrize("name", PROCESSES)
def test_reloaded_model_gives_same_samples_and_nelbo(name):
    model = build_tiny_model(name)
    model.generation_config.temperature = 0.5
    model.save_pretrained("saved")
    loaded_model = transformers.AutoModel.from_pretrained("saved")
    assert torch.equal(loaded_model.generate(seed=0), model.generate(seed=0))
    expected_nelbo = hd.evaluate_nelbo(model, [[0, 1, 2]]).nelbo
    assert hd.evaluate_nelbo(loaded_model, [[0, 1, 2]]).nelbo == pytest.approx(expected_nelbo)
    config = json.loads(CONFIG_PATH.read_text())
    assert config["format_version"] == 1
    assert not config.keys() & {"rate_matrix", "transition_matrices"}


def test_saved_model_loads_through_shim_without_importing_data_libraries():
    model = build_text_model()
    build_pipeline(model).save_pretrained("saved")
    transformers.AutoModel.from_pretrained("saved", trust_remote_code=True).save_pretrained("resaved")
    assert [path.name for path in Path("resaved").glob("*.py")] == ["modeling_diffusion_lm.py"]
    outputs, token_ids, imported_libraries = json.loads(run_python(LOAD_WITHOUT_IMPORT))
    assert outputs == build_pipeline(model)(seed=0)
    assert token_ids == model.generate(seed=0).tolist()
    assert imported_libraries == []


def remove_weight():
    weights = load_file(WEIGHTS_PATH)
    del weights["trunk.norm.weight"]
    save_file(weights, WEIGHTS_PATH)


def add_weight():
    save_file(load_file(WEIGHTS_PATH) | {"extra": torch.ones(1)}, WEIGHTS_PATH)


def update_config(**config_fields):
    CONFIG_PATH.write_text(json.dumps(json.loads(CONFIG_PATH.read_text()) | config_fields))


def truncate_weights():
    WEIGHTS_PATH.write_bytes(WEIGHTS_PATH.read_bytes()[:-100])


def convert_weights_to_pickle():
    torch.save(load_file(WEIGHTS_PATH), "saved/pytorch_model.bin")
    WEIGHTS_PATH.unlink()


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (remove_weight, "Missing weights: trunk.norm.weight"),
        (add_weight, "Unexpected weights: extra"),
        (lambda: update_config(intermediate_size=8), "weights: .*trunk.layers.0.down"),
        (lambda: update_config(format_version=99, new_field=1), "format_version.99.*Upgrade"),
        (truncate_weights, "truncated"),
        (convert_weights_to_pickle, "model.safetensors"),
    ],
)
def test_corrupt_directory_raises_error_naming_the_cause(corrupt_directory, message):
    build_model().save_pretrained("saved")
    corrupt_directory()
    with pytest.raises((ValueError, OSError), match=message):
        transformers.AutoModel.from_pretrained("saved")
