"""Corruption and training objectives."""
