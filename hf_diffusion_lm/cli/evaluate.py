"""Measure a model's NELBO on a file or a dataset, the quality of its samples, or its scores on benchmark tasks."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from importlib.util import find_spec
from textwrap import indent

from .. import distributed
from ..data.arguments import ReadingArguments
from ..data.sources import DatasetSource, FileSource, Source
from ..evaluation.nelbo import evaluate_nelbo
from ..evaluation.orders import evaluate_orders, validate_order
from ..evaluation.quality import DEFAULT_JUDGE, evaluate_samples
from ..evaluation.results import Bound, MetricValue
from ..models.modeling import DiffusionLM
from ..pipelines.console import print_on_main_process
from ..pipelines.pipeline import DiscreteDiffusionPipeline
from ..validation import cli_field, validate_integer
from .evaluate_tasks import TaskArguments, evaluate_tasks
from .loading import LoadingArguments
from .output import JsonlWriter, format_json_line, open_jsonl_writer, validate_output_path
from .parsing import CommandParser, build_arguments
from .sampling_arguments import SamplingArguments

_DEFAULT_NUM_SAMPLES = 8
_DEFAULT_PLOT_PATH = "loss_by_time.png"


@dataclass
class EvaluateArguments:
    """The flags that select what `evaluate` measures and reports."""

    data: str | None = cli_field(None, "A file, directory or glob to score.")
    split: str = cli_field("test", "The split of --dataset_name to score.")
    num_samples: int | None = cli_field(None, "Noised copies of each sequence. Default: 8, or up to 32 for --tasks.")
    num_timesteps: float | None = cli_field(None, "The number of steps T, or inf. Default: the model's.")
    order: str | None = cli_field(None, "Also score under left_to_right, right_to_left or random unmasking.")
    num_orders: int = cli_field(1, "The number of orders for --order random.")
    generate: int | None = cli_field(None, "Generate this many samples, and report their generative perplexity.")
    judge: str = cli_field(DEFAULT_JUDGE, "The causal language model that scores the samples. It must suit the data.")
    batch_size: int = cli_field(16, "Sequences in a forward pass. It does not change the results.")
    seed: int = cli_field(0, "The seed of the noise and the samples.")
    plot: str | None = field(
        default=None,
        metadata={
            "help": f"Plot the loss against t in this new file, or without a value in {_DEFAULT_PLOT_PATH}.",
            "nargs": "?",
            "const": _DEFAULT_PLOT_PATH,
        },
    )
    output: str | None = cli_field(None, "Write each score and each sample to this new JSONL file as it finishes.")
    json: bool = cli_field(False, "Print the results as one JSON object.")


def build_parser() -> CommandParser:
    """Return the parser of `diffusion-lm evaluate`."""
    groups = {
        "Evaluation": EvaluateArguments,
        "Data": ReadingArguments,
        "Tasks": TaskArguments,
        "Sampling": SamplingArguments,
        "Loading": LoadingArguments,
    }
    return CommandParser("evaluate", __doc__, groups, positionals={"model": "A model directory or a Hub id."})


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm evaluate`."""
    options = build_parser().parse_options(arguments)
    args = build_arguments(EvaluateArguments, options)
    reading_args = build_arguments(ReadingArguments, options)
    task_args = build_arguments(TaskArguments, options)
    sampling_args = build_arguments(SamplingArguments, options)
    loading_args = build_arguments(LoadingArguments, options)
    _validate_task_arguments(task_args, options)
    if task_args.tasks is None:
        _validate_arguments(args, reading_args, sampling_args)
    # This initializes the process group, on which the path checks depend.
    loading_args.resolve_device()
    validate_output_path(args.output)
    validate_output_path(args.plot, "--plot")
    model = loading_args.load_model(options["model"])

    if task_args.tasks is not None:
        backend_options = {"batch_size": args.batch_size, "seed": args.seed}
        backend_options |= {} if args.num_samples is None else {"num_samples": args.num_samples}
        with open_jsonl_writer(args.output) as write_rows:
            task_results = evaluate_tasks(model, task_args, backend_options, sampling_args.get_options(), write_rows)
        tables = (f"{task}\n{indent(_format_table(metrics), '  ')}" for task, metrics in task_results.items())
        print_on_main_process(format_json_line(task_results) if args.json else "\n".join(tables))
        return

    results: dict[str, MetricValue] = {}
    with open_jsonl_writer(args.output) as write_rows:
        if args.data is not None or reading_args.dataset_name is not None:
            results |= _evaluate_data(model, args, reading_args, write_rows)
        if args.generate is not None:
            results |= _evaluate_generated_samples(model, args, sampling_args, write_rows)
    print_on_main_process(format_json_line(results) if args.json else _format_table(results))


def _validate_task_arguments(task_args: TaskArguments, options: Mapping[str, object]) -> None:
    """Reject each flag that would have no effect, with or without `--tasks`."""
    if task_args.tasks is None:
        if names := [field.name for field in fields(TaskArguments) if field.name in options]:
            raise ValueError(f"--{names[0]} requires --tasks.")
        return
    data_flags = [field.name for field in fields(ReadingArguments)]
    data_flags += ["data", "split", "num_timesteps", "order", "num_orders", "generate", "judge", "plot"]
    if names := [name for name in data_flags if name in options]:
        raise ValueError(f"--{names[0]} cannot be combined with --tasks.")


def _validate_arguments(
    args: EvaluateArguments, reading_args: ReadingArguments, sampling_args: SamplingArguments
) -> None:
    source_count = (args.data is not None) + (reading_args.dataset_name is not None)
    if source_count > 1 or (source_count == 0 and (args.generate is None or args.plot or args.order)):
        raise ValueError("Give one of --data, --dataset_name and --tasks. --generate alone needs none of them.")
    sampling_options = sampling_args.get_options()
    if sampling_options and args.generate is None:
        raise ValueError(f"--{next(iter(sampling_options))} requires --generate or --tasks.")
    if args.num_orders != 1 and args.order is None:
        raise ValueError("--num_orders requires --order random.")
    if args.plot and find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if args.num_samples is not None:
        # One sample has no standard error.
        validate_integer("num_samples", args.num_samples, minimum=2)


def _open_source(model: DiffusionLM, args: EvaluateArguments, reading_args: ReadingArguments) -> Source:
    packing = False if model.config.records else None
    if args.data is None:
        return DatasetSource.from_hub(args.split, reading_args, packing)
    return FileSource(args.data, reading_args, packing)


def _evaluate_data(
    model: DiffusionLM, args: EvaluateArguments, reading_args: ReadingArguments, write_rows: JsonlWriter
) -> dict[str, MetricValue]:
    if args.order is not None:
        validate_order(model, args.order, args.num_orders)
    source = _open_source(model, args, reading_args)
    examples = list(source.iter_examples())
    _print_notes(source.describe_unused())
    num_timesteps = args.num_timesteps
    if num_timesteps is not None and num_timesteps.is_integer():
        num_timesteps = int(num_timesteps)
    is_main_process = distributed.get_rank() == 0

    bound = evaluate_nelbo(
        model,
        examples,
        args.num_samples or _DEFAULT_NUM_SAMPLES,
        num_timesteps,
        args.batch_size,
        args.seed,
        progress=is_main_process,
        across_ranks=True,
        on_scores=write_rows,
    )
    _print_notes(bound.get_caveats())
    if model.config.num_classes and not bound.is_label_conditional:
        hint = "--label_column to condition on the class labels"
        if model.config.value_knots is not None:
            hint = "--value_column to condition on the values"
        _print_notes([f"These figures are unconditional. Give {hint}."])
    results = bound.to_dict() | {"num_sequences": len(bound.per_sequence), "num_empty_rows": source.num_empty_rows}
    if args.plot and is_main_process:
        _save_plot(bound, args.plot)
    if args.order is not None:
        score = evaluate_orders(
            model,
            examples,
            args.order,
            args.num_orders,
            args.batch_size,
            args.seed,
            progress=is_main_process,
            across_ranks=True,
        )
        results |= {"order_nll": score.nats_per_token, "order_perplexity": score.perplexity}
    return results


def _evaluate_generated_samples(
    model: DiffusionLM, args: EvaluateArguments, sampling_args: SamplingArguments, write_rows: JsonlWriter
) -> dict[str, MetricValue]:
    pipe = DiscreteDiffusionPipeline(model, device=model.device)
    options = sampling_args.get_options()
    options.update(num_return_sequences=args.generate, batch_size=args.batch_size)
    texts: dict[int, str] = {}
    for batch in pipe.batches(across_ranks=True, seed=args.seed, **options):
        write_rows({"sample": index, **result} for _, index, result in batch)
        texts |= {index: result["generated_text"] for _, index, result in batch}
    if distributed.get_rank() != 0:
        return {}
    quality = evaluate_samples([texts[index] for index in sorted(texts)], args.judge, progress=True)
    if quality.num_unknown_tokens:
        _print_notes([f"The judge read {quality.num_unknown_tokens:,} unknown tokens, so its perplexity is too low."])
    return {name.replace("num_", "generated_"): value for name, value in asdict(quality).items()}


def _print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        print_on_main_process(note, file=sys.stderr)


def _format_table(results: Mapping[str, MetricValue]) -> str:
    width = max(map(len, results), default=0) + 2
    return "\n".join(f"{name:{width}}{_format_value(name, value)}" for name, value in results.items())


def _format_value(name: str, value: MetricValue) -> str:
    if value is None:
        return "none: the tokenizer loses part of the text" if name == "bits_per_byte" else "none"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4f}" if isinstance(value, float) else f"{value:,}"


def _save_plot(bound: Bound, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot()
    bin_count = len(bound.curve)
    axes.stairs(bound.curve.numpy(), [index / bin_count for index in range(bin_count + 1)], fill=True)
    axes.set(xlabel="t (0 is clean)", ylabel="nats per token per unit of t", xlim=(0, 1))
    axes.set_title(f"Area {bound.nelbo - bound.prior:.3f} ± {bound.stderr:.3f}, prior term {bound.prior:.3f}")
    figure.savefig(path, dpi=120)
