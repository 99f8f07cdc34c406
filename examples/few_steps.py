"""Compare a distilled model with its teacher, by the validity of molecules or by generative perplexity.

python examples/few_steps.py molecules TEACHER STUDENT   # needs RDKit
python examples/few_steps.py text TEACHER STUDENT

For text, a lower temperature trades entropy for perplexity, so compare rows of equal entropy.
"""

import argparse

import transformers
from molecules import canonicalize_valid_smiles
from rdkit import RDLogger

import hf_diffusion_lm as hd


def describe_molecules(texts, args):
    molecules = canonicalize_valid_smiles(texts)
    return f"{len(molecules) / len(texts):.1%} valid | {len(set(molecules)) / max(len(molecules), 1):.1%} unique"


def describe_text(texts, args):
    quality = hd.evaluate_samples(texts, args.judge)
    return f"perplexity {quality.generative_perplexity:.0f} | entropy {quality.entropy:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("molecules", "text"))
    parser.add_argument("teacher")
    parser.add_argument("student")
    parser.add_argument("--teacher_steps", type=int, default=32, help="Default: 32.")
    parser.add_argument("--student_steps", type=int, default=8, help="Default: 8.")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[1.0], help="Default: 1.")
    parser.add_argument("--count", type=int, default=1024, help="Samples per row. Default: 1024.")
    parser.add_argument("--judge", default="distilbert/distilgpt2", help="The causal model that scores text.")
    args = parser.parse_args()
    RDLogger.DisableLog("rdApp.*")
    describe_samples = describe_molecules if args.task == "molecules" else describe_text
    print("| Model | Steps | Temperature | Quality | Diversity |")
    for role, step_counts in {
        "teacher": (args.teacher_steps, args.student_steps),
        "student": [args.student_steps],
    }.items():
        pipe = transformers.pipeline("discrete-diffusion-generation", model=getattr(args, role))
        for step_count in step_counts:
            for temperature in args.temperatures:
                options = {"num_inference_steps": step_count, "temperature": temperature}
                texts = [
                    output["generated_text"] for output in pipe(num_return_sequences=args.count, seed=0, **options)
                ]
                print(f"| {role} | {step_count} | {temperature:g} | {describe_samples(texts, args)} |", flush=True)


if __name__ == "__main__":
    main()
