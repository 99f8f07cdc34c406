"""The module in a saved model directory that `trust_remote_code=True` imports.

It imports the installed package. A copy of the modeling code would break with later versions of transformers.
"""

import os
from pathlib import Path

SHIM_FILE = "modeling_diffusion_lm.py"
AUTO_MAP = {
    "AutoConfig": "modeling_diffusion_lm.DiffusionLMConfig",
    "AutoModel": "modeling_diffusion_lm.DiffusionLM",
    "AutoModelForMaskedLM": "modeling_diffusion_lm.DiffusionLM",
    "AutoModelForCausalLM": "modeling_diffusion_lm.ServedDiffusionLM",
}
# transformers does not check imports inside `try`, so it does not suggest installing a package name from PyPI.
_SHIM_SOURCE = '''"""Loads this model through the installed hf_diffusion_lm package."""

try:
    from hf_diffusion_lm import DiffusionLM, DiffusionLMConfig, ServedDiffusionLM
except ModuleNotFoundError as error:
    if error.name != "hf_diffusion_lm":
        raise
    raise ImportError(
        "This model needs the hf_diffusion_lm package, which is not on PyPI. "
        "Run `pip install .` in a clone of its repository."
    ) from None
'''


def write_shim(save_directory: str | os.PathLike[str]) -> None:
    """Write `SHIM_FILE` to `save_directory`."""
    Path(save_directory, SHIM_FILE).write_text(_SHIM_SOURCE, encoding="utf-8")
