"""The comparison of time_to_quality.py with 30 minutes for dense.py, on the last of `--texts`."""

from time_to_quality import Case, compare_recipes


def run_benchmark(args):
    case = Case(args.texts[-1], "char", 10 if args.quick else 1800)
    return compare_recipes([case], dense_learning_rates=[1e-3, 2e-3], time_fractions=[1, 0.1])
