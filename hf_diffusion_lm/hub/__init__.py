"""Model cards, uploads to the Hub, and the loader shim of a saved model."""
