"""The commands of `diffusion-lm`. Each command's module defines `build_parser()` and `main(arguments)`."""
