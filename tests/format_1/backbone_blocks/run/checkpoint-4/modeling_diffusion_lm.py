"""Loads this model through the installed hf_diffusion_lm package."""

try:
    from hf_diffusion_lm import DiffusionLM, DiffusionLMConfig, ServedDiffusionLM
except ModuleNotFoundError as error:
    if error.name != "hf_diffusion_lm":
        raise
    raise ImportError(
        "This model needs the hf_diffusion_lm package, which is not on PyPI. "
        "Run `pip install .` in a clone of its repository."
    ) from None
