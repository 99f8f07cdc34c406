"""Constrained decoding with token automata: regular expressions, JSON schemas and SMILES."""
