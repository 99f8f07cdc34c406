"""Plot each sampler's quality against its forward passes in samplers.png, for an absorbing SMILES model. Needs RDKit.

The second panel counts distinct valid molecules, so that a sampler gains nothing from duplicates.
"""

import argparse

import transformers
from matplotlib.figure import Figure
from molecules import canonicalize_valid_smiles
from rdkit import RDLogger

import hf_diffusion_lm  # noqa: F401  (registers the pipeline)


def build_sweep(name, values, **options):
    return [options | {name: value} for value in values]


SWEEPS = {
    "ancestral": build_sweep("num_inference_steps", [4, 8, 16, 1024]),
    **{
        f"confidence, by {metric}": build_sweep(
            "num_inference_steps", [4, 8, 1024], sampler="confidence", confidence_by=metric
        )
        for metric in ("probability", "margin", "entropy")
    },
    "threshold": build_sweep("confidence_threshold", [0.3, 0.6, 0.9], sampler="threshold"),
    "entropy_bound": build_sweep("entropy_bound", [3, 1, 0.1], sampler="entropy_bound"),
    "remask": build_sweep("num_inference_steps", [8, 32, 96, 256], sampler="remask"),
    "ancestral, in blocks": build_sweep("block_length", [8, 1]),
}


def evaluate_sampler(pipe, num_samples, options):
    """Return the forward passes per sample, and the fractions of samples that are valid, and valid and distinct."""
    batch_sizes = []
    embedding = pipe.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output))):
        outputs = pipe(num_return_sequences=num_samples, seed=0, **options)
    molecules = canonicalize_valid_smiles(output["generated_text"] for output in outputs)
    return sum(batch_sizes) / num_samples, len(molecules) / num_samples, len(set(molecules)) / num_samples


def save_plot(results):
    figure = Figure(figsize=(10, 4), layout="constrained")
    valid_axes, distinct_axes = figure.subplots(1, 2, sharey=True)
    for name, points in results.items():
        pass_counts, valid_fractions, distinct_fractions = zip(*points, strict=True)
        valid_axes.plot(pass_counts, valid_fractions, "o-", label=name, markersize=4)
        distinct_axes.plot(pass_counts, distinct_fractions, "o-", markersize=4)
    ticks = [4, 8, 16, 32, 64, 128]
    for axes, title in ((valid_axes, "Valid"), (distinct_axes, "Valid and distinct")):
        axes.set(xscale="log", xlabel="Forward passes per sample", title=title)
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.minorticks_off()
    valid_axes.set_ylabel("Fraction of samples")
    figure.legend(loc="outside right center", fontsize=9)
    figure.savefig("samplers.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=500, help="Samples per point. Default: 500.")
    args = parser.parse_args()
    RDLogger.DisableLog("rdApp.*")
    pipe = transformers.pipeline("discrete-diffusion-generation", model=args.model)
    results = {}
    for name, sweep in SWEEPS.items():
        results[name] = [evaluate_sampler(pipe, args.count, options) for options in sweep]
        summaries = ("{:.1f} passes, {:.0%} valid, {:.0%} distinct".format(*point) for point in results[name])
        print(f"{name}: {'; '.join(summaries)}")
    save_plot(results)


if __name__ == "__main__":
    main()
