"""Run the CUDA tests and the GPU benchmarks within a time limit. Needs one GPU with 80 GB of memory.

Every measurement has its own process, so that an error or a timeout loses no other. The processes first compile in
parallel, alongside the tests, and are then timed one at a time. The output directory gets results.json, results.md,
tests.log and measurements.log; all but results.md are updated as the run proceeds. The exit code is 1 if a test or a
measurement fails. A missed target is only reported.

    python benchmarks/on_gpu.py --output_dir runs/gpu
    python benchmarks/on_gpu.py --output_dir runs/smoke --smoke    # checks the script on a CPU, at toy sizes
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil
from tables import print_table

ROOT = Path(__file__).resolve().parents[1]
TEST_PATTERNS = ("tests/**/test_cuda*.py", "tests/**/test_devices*.py")
PREPARATION_TIME_FRACTION = 0.65
MEASUREMENT_TIMEOUT_SECONDS = 45
# Name -> (function of gpu_cases.py, *arguments). Compiled training comes first, to release its memory.
MEASUREMENTS = {
    "environment": ("get_environment",),
    "training/static": ("measure_training", "static"),
    "training/layers": ("measure_training", "layers"),
    "training/dense_compiled": ("measure_training", "dense_compiled"),
    "training/dense": ("measure_training", "dense"),
    "training/eager": ("measure_training", "eager"),
    "matmul": ("measure_matmul",),
    **{
        f"sampling_{batch_size}/{variant}": ("measure_sampling", variant, batch_size)
        for batch_size in (1, 16)
        for variant in ("static", "dense", "eager")
    },
    "blocks/static": ("measure_block_sampling", "static"),
    "blocks/gpt2": ("measure_gpt2", "dynamic"),
    "blocks/gpt2_compiled": ("measure_gpt2", "static"),
    "blocks/eager": ("measure_block_sampling", "eager"),
    "trainer/static": ("measure_trainer", True),
    "trainer/eager": ("measure_trainer", False),
}
# (Description, prefix of our measurements, baseline, target ratio of the "static" variant).
COMPARISONS = [
    ("Training, 32 x 1,024: fraction of the matmul rate", "training", "matmul", 0.45),
    ("Training: speedup over dense.py", "training", "training/dense", 2.5),
    ("Training: speedup over compiled dense.py", "training", "training/dense_compiled", 1),
    ("Sampling, 1 x 1,024 in 64 steps: speedup over dense.py", "sampling_1", "sampling_1/dense", 6),
    ("Sampling, 16 x 1,024 in 64 steps: speedup over dense.py", "sampling_16", "sampling_16/dense", 5),
    ("Blocks of 16, 4 tokens per step: speedup over cached GPT-2", "blocks", "blocks/gpt2", 10),
    ("Blocks: speedup over GPT-2 with a compiled static cache", "blocks", "blocks/gpt2_compiled", None),
    ("Trainer, default model: speedup over uncompiled", "trainer", "trainer/eager", 4),
]


def run_measurement(name, connection, log_path, smoke):
    """Run one measurement in a worker process, and send its result through `connection`."""
    with open(log_path, "w") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    gpu_cases = import_module("gpu_cases")

    def wait_for_device():
        connection.send("ready")
        connection.recv()

    settings = gpu_cases.Settings(wait_for_device, **gpu_cases.SMOKE_FIELDS if smoke else {})
    function_name, *arguments = MEASUREMENTS[name]
    result = getattr(gpu_cases, function_name)(settings, *arguments)
    sys.stdout.flush()
    connection.send(result)


def kill_process_tree(pid):
    """Kill a child process together with its compiler and pytest workers."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Worker:
    """The process of one measurement. `result` is None until it finishes, and has the key "error" if it fails."""

    def __init__(self, context, name, log_path, smoke):
        self.name = name
        self.log_path = log_path
        self.result = None
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=run_measurement, args=(name, child_connection, log_path, smoke))
        log_path.touch()
        self.process.start()
        child_connection.close()

    def wait_until_ready(self, deadline):
        self._receive(deadline, "preparation")

    def measure(self, deadline):
        with suppress(ConnectionError):  # If the process has exited, `_receive` reports it.
            self.connection.send("start")
        self._receive(deadline, "measurement")

    def _receive(self, deadline, stage):
        try:
            if self.connection.poll(max(deadline - time.monotonic(), 0)):
                message = self.connection.recv()
            else:
                message = {"error": f"timeout during {stage}"}
        except (EOFError, ConnectionError):
            self.process.join(5)
            message = {"error": f"exit code {self.process.exitcode} during {stage}; see measurements.log"}
        if message != "ready":
            self.result = message
            self.stop()

    def stop(self):
        if self.process.is_alive():
            kill_process_tree(self.process.pid)
        self.process.join(5)


def start_tests(output_directory, smoke):
    paths = sorted(str(path) for pattern in TEST_PATTERNS for path in ROOT.glob(pattern))
    if not paths:
        raise FileNotFoundError(f"No test file matches {TEST_PATTERNS} under {ROOT}.")
    options = ["--collect-only"] if smoke else ["--verbose", "--tb=short", "-n4", "--continue-on-collection-errors"]
    environment = {"CUDA_VISIBLE_DEVICES": "0"} | dict(os.environ)  # Otherwise conftest.py hides the GPU.
    with open(output_directory / "tests.log", "w") as log_file:
        command = [sys.executable, "-u", "-m", "pytest", *options, *paths]
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log_file, stderr=subprocess.STDOUT)


def wait_for_tests(process, deadline, output_directory):
    try:
        exit_code = process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        kill_process_tree(process.pid)
        return {"error": "timeout; see tests.log"}
    summary = (output_directory / "tests.log").read_text().strip().rpartition("\n")[2].strip("= ")
    return {"error" if exit_code else "summary": summary}


def compute_ratio(results, name, baseline_name):
    """Return the throughput of `name` relative to `baseline_name`, or None if either has no result."""
    measurement = results.get(name, {})
    baseline = results.get(baseline_name, {})
    if "seconds" not in measurement or "seconds" not in baseline:
        return None
    work_ratio = measurement["flops"] / baseline["flops"] if "flops" in measurement else 1
    return work_ratio * baseline["seconds"] / measurement["seconds"]


def iter_comparison_rows(results):
    for description, prefix, baseline_name, target in COMPARISONS:
        ratios = [
            compute_ratio(results, f"{prefix}/{variant}", baseline_name) for variant in ("eager", "layers", "static")
        ]
        cells = ["" if ratio is None else f"{ratio:.2f}" for ratio in ratios]
        if target is None:
            yield description, *cells, ""
        elif ratios[-1] is None:
            yield description, *cells, f"{target}: not measured"
        else:
            yield description, *cells, f"{target}: {'met' if ratios[-1] >= target else 'missed'}"


def record_result(results, name, result, output_directory):
    results[name] = result
    print(f"{name}: {json.dumps(result)}", flush=True)
    (output_directory / "results.json").write_text(json.dumps(results, indent=2))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True, help="The directory for results and logs.")
    parser.add_argument("--smoke", action="store_true", help="Use the CPU and toy sizes, and only collect the tests.")
    parser.add_argument("--only", default="", help="A regular expression that selects measurements, or 'tests'.")
    parser.add_argument("--timeout", type=float, default=520, help="The total time in seconds. Default: 520.")
    args = parser.parse_args()
    if not any(re.search(args.only, name) for name in ("tests", *MEASUREMENTS)):
        parser.error(f"--only {args.only!r} matches none of: tests, {', '.join(MEASUREMENTS)}.")
    return args


def run_all(args, log_directory):
    deadline = time.monotonic() + args.timeout
    preparation_deadline = time.monotonic() + args.timeout * PREPARATION_TIME_FRACTION
    context = multiprocessing.get_context("forkserver")
    # Preloading saves the import time, but a process that has queried CUDA cannot be forked.
    context.set_forkserver_preload(["gpu_cases"] if args.smoke else [])
    test_process = start_tests(args.output_dir, args.smoke) if re.search(args.only, "tests") else None
    names = [name for name in MEASUREMENTS if re.search(args.only, name) or name == "environment"]
    workers = [Worker(context, name, log_directory / f"{index}.log", args.smoke) for index, name in enumerate(names)]
    results = {}
    try:
        for worker in workers:
            worker.wait_until_ready(preparation_deadline)
        if test_process is not None:
            test_result = wait_for_tests(test_process, preparation_deadline, args.output_dir)
            record_result(results, "tests", test_result, args.output_dir)
        with open(args.output_dir / "measurements.log", "w") as log_file:
            for worker in workers:
                if worker.result is None:
                    worker.measure(min(time.monotonic() + MEASUREMENT_TIMEOUT_SECONDS, deadline))
                record_result(results, worker.name, worker.result, args.output_dir)
                print(f"===== {worker.name}\n{worker.log_path.read_text(errors='replace')}", file=log_file, flush=True)
    finally:
        for worker in workers:
            worker.stop()
    return results


def main():
    args = parse_arguments()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    # Measure this checkout, even if the package is not installed.
    import_paths = [str(ROOT), str(ROOT / "benchmarks"), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    sys.path.insert(0, str(ROOT))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # Eight processes compile at once.
    with tempfile.TemporaryDirectory() as log_directory:
        results = run_all(args, Path(log_directory))
    column_names = ["Comparison", "Eager", "Compiled layers", "Static shapes", "Target"]
    table = print_table(column_names, iter_comparison_rows(results))
    note = "Smoke test at toy sizes: these ratios are meaningless." if args.smoke else results["environment"]
    print(note)
    (args.output_dir / "results.md").write_text(f"{table}\n{note}\n")
    failed_names = [name for name, result in results.items() if "error" in result]
    if failed_names:
        sys.exit(f"Failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
