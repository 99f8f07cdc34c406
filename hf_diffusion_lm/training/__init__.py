"""`DiffusionTrainer` and its components."""
