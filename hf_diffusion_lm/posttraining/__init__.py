"""Reward and preference training: GRPO and DPO on per-sequence ELBOs."""
