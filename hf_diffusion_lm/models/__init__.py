"""The config, the networks, the output head, the KV cache, and loading and conversion."""
