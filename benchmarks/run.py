"""Run the CPU benchmarks, and rewrite the tables and plots of docs/performance.md. Keep the machine otherwise idle.

pip install ".[benchmarks]"
python benchmarks/run.py [--quick] [SECTION ...] [--texts FILE ...]
"""

import argparse
import re
import shutil
from importlib import import_module
from pathlib import Path

import torch
import transformers

from hf_diffusion_lm.models.kernels import has_fast_bf16

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# Each section is a module whose `run_benchmark(args)` returns Markdown.
QUICK_SECTIONS = ["against_dense", "against_gpt2", "against_diffusers", "interfaces", "growth", "time_to_quality"]
SECTIONS = [*QUICK_SECTIONS, "precision", "block_quality", "long_run"]


def describe_environment():
    cpu_name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    bf16_support = "with bf16" if has_fast_bf16(torch.device("cpu")) else "no bf16"
    return (
        f"{cpu_name} ({torch.backends.cpu.get_cpu_capability()}, {bf16_support}), {torch.get_num_threads()} threads; "
        f"torch {torch.__version__}, transformers {transformers.__version__}."
    )


def replace_section(page_path, section, markdown):
    """Replace the text between `<!-- section -->` and the next `<!-- end -->`."""
    pattern = rf"(?s)(?<=<!-- {section} -->\n).*?(?=<!-- end -->)"
    before, after = re.split(pattern, page_path.read_text(), maxsplit=1)
    page_path.write_text(before + markdown + after)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"Any of {', '.join(SECTIONS)}. Default: all.")
    parser.add_argument("--quick", action="store_true", help="Run small cases, and write to runs/performance.")
    parser.add_argument("--texts", nargs="+", help="Files or directories to train on. Default: Python's documentation.")
    args = parser.parse_args()
    if unknown_sections := sorted(set(args.sections) - set(SECTIONS)):
        parser.error(f"Unknown sections {unknown_sections}. Choose from: {', '.join(SECTIONS)}.")
    return args


def main():
    args = parse_arguments()
    args.texts = args.texts or [None]
    args.docs_directory = DOCS_DIRECTORY
    if args.quick:
        args.docs_directory = Path(shutil.copytree(DOCS_DIRECTORY, "runs/performance", dirs_exist_ok=True))
    transformers.logging.disable_progress_bar()
    for section in args.sections or (QUICK_SECTIONS if args.quick else SECTIONS):
        torch.manual_seed(0)
        markdown = import_module(section).run_benchmark(args)
        replace_section(args.docs_directory / "performance.md", section, f"{markdown}\n*{describe_environment()}*\n")


if __name__ == "__main__":
    main()
