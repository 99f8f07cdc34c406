"""Text pipelines, serving through `transformers serve`, and visualization of the denoising steps."""
