"""`evaluate_nelbo` as an `evaluate` metric."""

import os

import datasets
import evaluate

import hf_diffusion_lm


class Nelbo(evaluate.Metric):
    """An upper bound on the negative log-likelihood under a discrete diffusion model."""

    def _info(self) -> evaluate.MetricInfo:
        prediction_types = (datasets.Value("string"), datasets.List(datasets.Value("int64")))
        return evaluate.MetricInfo(
            description="An upper bound on the negative log-likelihood under a discrete diffusion model.",
            citation="",
            inputs_description=(
                "predictions: texts or token ids. model: a model or its name. Other arguments go to evaluate_nelbo."
            ),
            features=[datasets.Features({"predictions": feature}) for feature in prediction_types],
        )

    def _compute(
        self,
        predictions: list[str] | list[list[int]],
        model: str | os.PathLike[str] | hf_diffusion_lm.DiffusionLM,
        **options: object,
    ) -> dict[str, float | None]:
        if isinstance(model, str | os.PathLike):
            model = hf_diffusion_lm.DiffusionLM.from_pretrained(model)
        return hf_diffusion_lm.evaluate_nelbo(model, predictions, **options).to_dict()
