"""What `DiffusionHarnessLM` reports beyond the harness's metrics: Monte Carlo errors, truncation and unknown tokens."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NotRequired, TypedDict


class RequestResult(TypedDict, total=False):
    """The result of one request. `index` is its index in its document, such as the number of a choice."""

    task: str | None
    doc_id: int | None
    index: int
    num_truncated_tokens: int
    num_unknown_tokens: int
    log_prob: float
    stderr: float
    is_greedy: bool
    text: str


class TaskSummary(TypedDict):
    """Totals over one task. `monte_carlo_stderr` is the root mean square error of its log-likelihoods, in nats."""

    num_requests: int
    num_truncated_requests: int
    num_unknown_tokens: int
    num_exact_requests: NotRequired[int]
    monte_carlo_stderr: NotRequired[float]


def summarize_results(results: Iterable[RequestResult]) -> dict[str | None, TaskSummary]:
    """Return the summary of each task in `results`."""
    results_by_task = defaultdict(list)
    for result in results:
        results_by_task[result["task"]].append(result)
    summaries = {}
    for task, task_results in results_by_task.items():
        summary = TaskSummary(
            num_requests=len(task_results),
            num_truncated_requests=sum(result["num_truncated_tokens"] > 0 for result in task_results),
            num_unknown_tokens=sum(result["num_unknown_tokens"] for result in task_results),
        )
        if stderrs := [result["stderr"] for result in task_results if "stderr" in result]:
            summary["num_exact_requests"] = stderrs.count(0)
            summary["monte_carlo_stderr"] = math.sqrt(fmean(stderr**2 for stderr in stderrs))
        summaries[task] = summary
    return summaries
