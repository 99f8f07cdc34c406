"""Text generation.

`mixin.py` validates a call and builds a `GenerationLoop` (`loop.py`). The loop applies `DenoisingStep` (`step.py`) to
a `GenerationState` (`state.py`) until every sequence is finished. A step calls a `Sampler`, which reads logits from a
`Denoiser`, whose `CachePolicy` decides which tokens the network recomputes.
"""
