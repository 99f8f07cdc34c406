"""`evaluate_samples` as an `evaluate` metric."""

from dataclasses import asdict

import datasets
import evaluate

import hf_diffusion_lm


class GenerativePerplexity(evaluate.Metric):
    """The perplexity of samples under a causal language model, with their entropy and repetition."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="The perplexity of samples under a causal language model, with their entropy and repetition.",
            citation="",
            inputs_description="predictions: texts. Other arguments, such as judge, go to evaluate_samples.",
            features=datasets.Features({"predictions": datasets.Value("string")}),
        )

    def _compute(self, predictions: list[str], **options: object) -> dict[str, float]:
        return asdict(hf_diffusion_lm.evaluate_samples(list(predictions), **options))
