"""Time this checkout against a checkout of another commit on the CPU, through the public API.

Each checkout runs in its own process, and their calls alternate. A case's ratio is the median, over pairs of adjacent
calls, of this checkout's time divided by the other's. The exit code is 1 if a ratio exceeds --max_ratio.

    git worktree add ../baseline COMMIT
    python benchmarks/against_release.py ../baseline
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from tables import print_table

ROOT = Path(__file__).resolve().parents[1]
MIN_NUM_ROUNDS = 3


def select_checkout(checkout):
    """Initialize a worker process, before it imports the library."""
    sys.path.insert(0, str(checkout))
    library_path = import_module("release_cases").get_library_path()
    if not Path(library_path).is_relative_to(checkout):
        raise ImportError(f"Expected hf_diffusion_lm from {checkout}, got {library_path}.")


def get_case_names():
    return import_module("release_cases").CASE_NAMES


def measure_case(case_name, seed):
    return import_module("release_cases").measure_case(case_name, seed)


def compare_case(baseline_worker, current_worker, case_name, deadline):
    """Return the baseline's and this checkout's durations in each round, after one round of warm-up."""
    durations = {baseline_worker: [], current_worker: []}
    workers = list(durations)
    round_index = 0
    while round_index <= MIN_NUM_ROUNDS or time.monotonic() < deadline:
        for worker in workers:
            durations[worker].append(worker.submit(measure_case, case_name, round_index).result())
        workers.reverse()
        round_index += 1
    return durations[baseline_worker][1:], durations[current_worker][1:]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="The root directory of the other commit's checkout.")
    parser.add_argument("--cases", default="", help="A regular expression that selects cases by name.")
    parser.add_argument("--seconds", type=float, default=140, help="The time to divide among cases. Default: 140.")
    parser.add_argument("--max_ratio", type=float, default=1.05, help="The largest passing ratio. Default: 1.05.")
    args = parser.parse_args()
    if not (args.checkout / "hf_diffusion_lm/__init__.py").exists():
        parser.error(f"checkout must contain the hf_diffusion_lm package, got {args.checkout}.")
    return args


def main():
    args = parse_arguments()
    context = multiprocessing.get_context("spawn")
    ratios = {}
    with (
        ProcessPoolExecutor(1, context, select_checkout, (args.checkout.resolve(),)) as baseline_worker,
        ProcessPoolExecutor(1, context, select_checkout, (ROOT,)) as current_worker,
    ):
        futures = [worker.submit(get_case_names) for worker in (baseline_worker, current_worker)]
        all_case_names = [future.result() for future in futures][-1]
        case_names = [name for name in all_case_names if re.search(args.cases, name)]
        if not case_names:
            sys.exit(f"--cases {args.cases!r} matches none of {all_case_names}.")

        def iter_rows():
            start_time = time.monotonic()
            for case_number, name in enumerate(case_names, 1):
                deadline = start_time + args.seconds * case_number / len(case_names)
                baseline, current = compare_case(baseline_worker, current_worker, name, deadline)
                round_ratios = [seconds / other for seconds, other in zip(current, baseline, strict=True)]
                ratios[name] = statistics.median(round_ratios)
                yield (
                    name,
                    f"{1000 * statistics.median(baseline):.0f}",
                    f"{1000 * statistics.median(current):.0f}",
                    f"{ratios[name]:.2f}",
                    f"{min(round_ratios):.2f} to {max(round_ratios):.2f}",
                    str(len(round_ratios)),
                )

        print_table(["Case", "Baseline, ms", "This checkout, ms", "Ratio", "Range", "Rounds"], iter_rows())
    slow_cases = [name for name, ratio in ratios.items() if ratio > args.max_ratio]
    if slow_cases:
        sys.exit(f"Ratio above {args.max_ratio}: {'; '.join(slow_cases)}")


if __name__ == "__main__":
    main()
