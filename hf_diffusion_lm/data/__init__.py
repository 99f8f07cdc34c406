"""Reading files and datasets, tokenization, validation splits, packing and collation."""
