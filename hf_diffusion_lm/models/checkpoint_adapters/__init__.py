"""Adapters for published checkpoints, which load without their remote code. `table.py` lists them."""
