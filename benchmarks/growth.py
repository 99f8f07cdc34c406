"""The growth of time and memory at ten times the length, vocabulary, batch size and step count."""

from dataclasses import replace

import torch
from dense import Shape
from plots import save_bar_chart
from tables import print_table
from timing import measure_seconds, measure_tensor_megabytes, run_in_subprocess
from workloads import build_model, build_sampling_workload, build_training_workload

SHAPE = Shape("absorbing", 192, 3, 3, 5000, 160)
BATCH_SIZE = 4
NUM_STEPS = 12
SCALED_CASES = {
    "length": (replace(SHAPE, length=10 * SHAPE.length), BATCH_SIZE, NUM_STEPS),
    "vocabulary": (replace(SHAPE, vocab=10 * SHAPE.vocab), BATCH_SIZE, NUM_STEPS),
    "batch": (SHAPE, 10 * BATCH_SIZE, NUM_STEPS),
    "steps": (SHAPE, BATCH_SIZE, 10 * NUM_STEPS),
}
TASKS = ("sampling", "training")


def measure_cost(task, shape, batch_size, num_steps):
    torch.manual_seed(0)
    model = build_model(shape)
    if task == "sampling":
        workload = build_sampling_workload(model, batch_size, num_steps)
    else:
        workload = build_training_workload(model, shape, batch_size)
    megabytes = measure_tensor_megabytes(workload)  # This is also the warm-up.
    return measure_seconds(workload, 3), megabytes


def iter_rows(names):
    base_costs = {task: run_in_subprocess(measure_cost, task, SHAPE, BATCH_SIZE, NUM_STEPS) for task in TASKS}
    for name in names:
        row = [name]
        for task in TASKS:
            if name == "steps" and task == "training":
                row += ["", ""]
            else:
                costs = run_in_subprocess(measure_cost, task, *SCALED_CASES[name])
                row += [f"{cost / base_cost:.1f}" for cost, base_cost in zip(costs, base_costs[task], strict=True)]
        yield row


def run_benchmark(args):
    column_names = ["Ten times the", "Sampling time", "Sampling memory", "Training time", "Training memory"]
    table = print_table(column_names, iter_rows(["steps"] if args.quick else SCALED_CASES))
    return table + save_bar_chart(
        table,
        args.docs_directory,
        name="growth",
        title="Growth at ten times the size",
        num_label_columns=1,
        value_columns=slice(1, 5),
    )
