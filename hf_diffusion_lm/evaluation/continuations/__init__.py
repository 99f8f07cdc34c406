"""Log-likelihoods of continuations given contexts, with as few forward passes as possible, for task benchmarks."""
