"""Visualization of the denoising steps."""
