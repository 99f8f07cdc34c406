"""Plot each guidance method's hit rate against validity or diversity, for a range of guidance scales.

python examples/guidance.py logp MODEL,CLASSIFIER [MODEL,CLASSIFIER ...]     # evaluated by RDKit
python examples/guidance.py intents MODEL,CLASSIFIER --judge_data TRAIN_CSV  # evaluated by a scikit-learn classifier
"""

import argparse
import csv
from itertools import cycle, islice, pairwise, product
from statistics import fmean
from typing import NamedTuple

import transformers
from matplotlib.figure import Figure
from prepare_logp import get_logp_label
from rdkit import RDLogger
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import hf_diffusion_lm as hd

SCALES = (0, 1, 2, 4, 8)
METHOD_COLORS = {None: "C0", "first_order": "C1", "exact": "C2"}  # None is classifier-free guidance.


class Scores(NamedTuple):
    hit_rate: float
    quality: float
    distinct_hit_rate: float


class LogpEvaluator:
    quality_name = "Valid"

    def get_target_labels(self, config):
        return ["high"]

    def score(self, texts, labels):
        valid_texts = [text for text in texts if get_logp_label(text)]
        hits = [text for text in valid_texts if get_logp_label(text) == "high"]
        return Scores(len(hits) / max(len(valid_texts), 1), len(valid_texts) / len(texts), len(set(hits)) / len(texts))


class IntentEvaluator:
    quality_name = "Distinct word pairs"

    def __init__(self, csv_path):
        with open(csv_path, newline="") as file:
            rows = list(csv.DictReader(file))
        self.classifier = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LinearSVC())
        self.classifier.fit([row["text"] for row in rows], [row["category"] for row in rows])

    def get_target_labels(self, config):
        return config.class_names

    def score(self, texts, labels):
        is_hit = self.classifier.predict(texts) == labels
        distinct_hits = {text for text, hit in zip(texts, is_hit, strict=True) if hit}
        word_pairs = [pair for text in texts for pair in pairwise(text.split())]
        return Scores(fmean(is_hit), len(set(word_pairs)) / max(len(word_pairs), 1), len(distinct_hits) / len(texts))


def sweep_scales(pipe, evaluator, labels, **options):
    scores = []
    for scale in SCALES:
        outputs = pipe([""] * len(labels), label=labels, guidance_scale=scale, seed=range(len(labels)), **options)
        scores.append(evaluator.score([output["generated_text"] for (output,) in outputs], labels))
    return scores


def plot_model(axes, model_name, classifier_name, evaluator, args):
    pipe = transformers.pipeline("discrete-diffusion-generation", model=model_name, num_inference_steps=args.steps)
    classifier = hd.DiffusionClassifier.from_pretrained(classifier_name).to(pipe.device)
    process = pipe.model.config.process
    labels = list(islice(cycle(evaluator.get_target_labels(pipe.model.config)), args.count))
    for method, rule in [*product((None, "first_order"), ("logits", "step")), *product(["exact"], args.exact)]:
        classifier_options = {"classifier": classifier, "classifier_method": method} if method else {}
        scores = sweep_scales(pipe, evaluator, labels, guidance_rule=rule, **classifier_options)
        name = f"{(method or 'classifier-free').replace('_', '-')}, {rule}"
        cells = [" / ".join(f"{100 * value:.0f}" for value in point) for point in scores]
        print(f"| {process} | {name} | {' | '.join(cells)} |", flush=True)

        hit_rates, qualities, _ = zip(*scores, strict=True)
        color = METHOD_COLORS[method]
        axes.plot(qualities, hit_rates, "o-" if rule == "logits" else "s--", color=color, label=name, markersize=4)
        axes.annotate(SCALES[-1], (qualities[-1], hit_rates[-1]), (3, 3), textcoords="offset points", color=color)
    title = f"{process} noise, scales {', '.join(map(str, SCALES))}"
    axes.set(xlabel=evaluator.quality_name, ylabel="Hit rate", title=title)
    axes.legend(fontsize=8)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("logp", "intents"))
    parser.add_argument("pairs", nargs="+", help="MODEL,CLASSIFIER: a class-conditional model and its classifier.")
    parser.add_argument("--judge_data", help="For intents: a CSV file with the columns text and category.")
    parser.add_argument("--count", type=int, default=256, help="Samples per point. Default: 256.")
    parser.add_argument("--steps", type=int, default=16, help="Sampling steps. Default: 16.")
    parser.add_argument("--exact", nargs="+", default=[], help="Rules to run with exact classifier guidance (slow).")
    args = parser.parse_args()
    if args.task == "intents" and args.judge_data is None:
        parser.error("The task 'intents' requires --judge_data.")
    return args


def main():
    args = parse_arguments()
    RDLogger.DisableLog("rdApp.*")
    evaluator = LogpEvaluator() if args.task == "logp" else IntentEvaluator(args.judge_data)
    figure = Figure(figsize=(5 * len(args.pairs), 4), layout="constrained")
    print(f"Each cell, in percent: hit rate / {evaluator.quality_name.lower()} / distinct hits among all samples.")
    for axes, pair in zip(figure.subplots(1, len(args.pairs), squeeze=False)[0], args.pairs, strict=True):
        model_name, classifier_name = pair.split(",")
        plot_model(axes, model_name, classifier_name, evaluator, args)
    figure.savefig(f"guidance_{args.task}.png", dpi=110)


if __name__ == "__main__":
    main()
