"""Comparison of samples with a distribution that a test has enumerated."""

from collections import Counter

from scipy.stats import chisquare


def assert_follows_distribution(samples, weights):
    """Assert that `samples` pass a chi-squared test against the unnormalized `weights`, a dict by outcome."""
    counts = Counter(samples)
    assert counts.keys() <= weights.keys()
    scale = len(samples) / sum(weights.values())
    # Rare outcomes share one bin.
    bins = {outcome: outcome if weight * scale >= 5 else None for outcome, weight in weights.items() if weight}
    observed = Counter()
    expected = Counter()
    for outcome, key in bins.items():
        observed[key] += counts[outcome]
        expected[key] += weights[outcome] * scale
    assert len(expected) > 1
    assert chisquare([observed[key] for key in expected], list(expected.values())).pvalue > 1e-4
