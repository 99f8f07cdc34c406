"""The NELBO, exact likelihoods, variant scores and sample quality."""

from pathlib import Path

from ..validation import validate_choice

METRIC_NAMES = ("nelbo", "generative_perplexity")


def metric_path(name: str) -> str:
    """Return the path of a metric script for `evaluate.load`.

    Args:
        name (`str`): `"nelbo"` or `"generative_perplexity"`.

    Returns:
        `str`: The path of the script inside the installed package.
    """
    validate_choice("metric", name, METRIC_NAMES)
    return str(Path(__file__).parent / "metrics" / f"{name}.py")
