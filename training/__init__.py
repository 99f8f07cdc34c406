"""The recipes. This directory is installed as `hf_diffusion_lm_recipes`, so that commands find them by name."""
