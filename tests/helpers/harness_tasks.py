"""Local lm-evaluation-harness tasks of each request type."""

import json

from helpers.factories import make_sentences, write_file, write_jsonl_file

TASK_NAMES = ["choice", "rolling", "writing"]


def write_tasks(directory="tasks"):
    """Write the tasks `TASK_NAMES`, of five documents each, and return their directory."""
    rows = [{"text": text, "choices": ["sat", "ran home slowly"], "label": 0} for text in make_sentences(5)]
    data_path = write_jsonl_file(rows, f"{directory}/rows.jsonl")
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": data_path}}, "test_split": "test"}
    tasks = {
        "choice": {
            "output_type": "multiple_choice",
            "doc_to_text": "text",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        },
        "rolling": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "bits_per_byte", "aggregation": "bits_per_byte", "higher_is_better": False}],
        },
        "writing": {
            "output_type": "generate_until",
            "doc_to_text": "text",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        },
    }
    for name, task in tasks.items():
        write_file(f"{directory}/{name}.yaml", json.dumps({"task": name, **common, **task}))
    return directory
