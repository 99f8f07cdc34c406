"""The `--tasks` mode of `evaluate`, which runs lm-evaluation-harness."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..models.modeling import DiffusionLM
from ..validation import cli_field, validate_choice, validate_integer
from .output import JsonlWriter

TaskResults = dict[str, dict[str, float | int | None]]


@dataclass
class TaskArguments:
    """The flags that select and format lm-evaluation-harness tasks."""

    tasks: list[str] | None = cli_field(None, "lm-evaluation-harness tasks, groups or YAML files, such as arc_easy.")
    include_path: str | None = cli_field(None, "A directory of additional task definitions.")
    num_fewshot: int | None = cli_field(None, "The number of few-shot examples. Default: the task's.")
    limit: int | None = cli_field(None, "Evaluate only this many documents of each task.")
    apply_chat_template: bool = cli_field(False, "Format each context with the tokenizer's chat template.")
    system_instruction: str | None = cli_field(None, "A system prompt for every context.")
    max_context_length: int | None = cli_field(None, "The harness's max_length. Default: the model's training length.")
    peft: str | None = cli_field(None, "A LoRA adapter to merge into the model.")

    def __post_init__(self) -> None:
        if self.tasks is not None and find_spec("lm_eval") is None:
            raise ValueError("--tasks needs lm-evaluation-harness: pip install lm-eval")
        if self.include_path is not None and not Path(self.include_path).is_dir():
            raise FileNotFoundError(f"--include_path {self.include_path} is not a directory.")
        if self.num_fewshot is not None:
            validate_integer("num_fewshot", self.num_fewshot, minimum=0)
        if self.limit is not None:
            validate_integer("limit", self.limit)


def evaluate_tasks(
    model: DiffusionLM,
    args: TaskArguments,
    backend_options: Mapping[str, Any],
    generation_options: Mapping[str, Any],
    write_rows: JsonlWriter,
) -> TaskResults:
    """Run the tasks, and return each one's metrics, Monte Carlo error and counts. Only rank 0 gets results."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from ..integrations.lm_eval import DiffusionHarnessLM
    from ..integrations.lm_eval_loading import merge_adapter

    if args.peft is not None:
        model = merge_adapter(model, args.peft)
    backend = DiffusionHarnessLM(model, max_length=args.max_context_length, **backend_options, **generation_options)
    names = [name for value in args.tasks or () for name in value.split(",")]
    # Indexing the thousands of built-in tasks takes seconds, so local ones are looked up first.
    task_manager = TaskManager(include_path=args.include_path, include_defaults=False)
    names_to_find = [name for name in names if not Path(name).is_file()]
    if not set(names_to_find) <= set(task_manager.all_tasks):
        task_manager = TaskManager(include_path=args.include_path)
    for name in names_to_find:
        validate_choice("task", name, task_manager.all_tasks)

    output = simple_evaluate(
        backend,
        tasks=names,
        task_manager=task_manager,
        num_fewshot=args.num_fewshot,
        limit=args.limit,
        apply_chat_template=args.apply_chat_template,
        system_instruction=args.system_instruction,
        gen_kwargs=_get_task_overrides(generation_options),
        log_samples=False,
    )
    write_rows(backend.results)
    if output is None:
        return {}
    summaries = backend.get_task_summaries()
    return {
        task: _select_metrics(metrics) | dict[str, Any](summaries.get(task, {}))
        for task, metrics in output["results"].items()
    }


def _get_task_overrides(generation_options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the flags that must replace a task's own generation arguments, under the harness's names."""
    overrides = dict(generation_options)
    if "max_new_tokens" in overrides:
        overrides["max_gen_toks"] = overrides.pop("max_new_tokens")
    if "temperature" in overrides:
        overrides.setdefault("do_sample", overrides["temperature"] > 0)
    elif overrides.get("do_sample"):
        overrides["temperature"] = 1.0
    return overrides or None


def _select_metrics(metrics: Mapping[str, Any]) -> dict[str, float | int | None]:
    """Keep the `metric,filter` entries. The harness writes "N/A" for an undefined standard error."""
    return {
        name.removesuffix(",none"): None if isinstance(value, str) else float(value)
        for name, value in metrics.items()
        if "," in name
    }
