"""The validation NELBO that the default recipe and dense.py reach in a fixed time, each on one thread.

Both models are 128 x 4 with sequences of 128 tokens, and `evaluate_nelbo` scores both. dense.py uses batches of 16 and
AdamW with a linear decay to 0. Time is the process's CPU time, so that runs can share a machine.
"""

import contextlib
import io
import json
import math
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from dense import Dense, Shape
from plots import save_bar_chart
from tables import print_table
from timing import map_in_subprocesses

import hf_diffusion_lm as hd
import hf_diffusion_lm_cli
from hf_diffusion_lm.models.modeling import DiffusionLMOutput

VALIDATION_FRACTION = 0.02
NUM_EVALUATION_SAMPLES = 2
LENGTH = 128
# The command would otherwise plan a size, and omit some attention layers and the separate head.
DENSE_SHAPE_FLAGS = ("--model_size=tiny", "--attention_interval=1", "--tie_word_embeddings=false")
DENSE_BATCH_SIZE = 16
DENSE_WARMUP_FRACTION = 0.02


class Case(NamedTuple):
    text_path: str | None
    tokenizer_name: str
    dense_seconds: float


class DenseAdapter(hd.DiffusionLM):
    """Lets `evaluate_nelbo` score a `Dense` model: its log-probabilities stand for the hidden states."""

    def __init__(self, config):
        super().__init__(config)
        # dense.py's mask token is an extra id after our vocabulary.
        self.dense = Dense(Shape("absorbing", 128, 4, 2, config.vocab_size + 1, LENGTH))

    def forward(self, input_ids=None, *, head_inputs=None, logits_to_keep=None, **options):
        if head_inputs is not None:
            return DiffusionLMOutput(logits=head_inputs)
        input_ids = input_ids.masked_fill(input_ids == self.config.mask_token_id, self.dense.mask)
        log_probs = self.dense.log_probs(input_ids, torch.zeros(len(input_ids), 1))
        return DiffusionLMOutput(last_hidden_state=log_probs[*logits_to_keep.T, : self.config.vocab_size])


def train_with_cli(output_directory, text_path, seconds, *flags):
    """Run `diffusion-lm train` on one thread for `seconds` of CPU time, and return the NELBO in nats per token."""
    arguments = [
        *("train", *flags, f"--max_minutes={seconds / 60}", f"--output_dir={output_directory}"),
        *(f"--validation_fraction={VALIDATION_FRACTION}", f"--eval_num_samples={NUM_EVALUATION_SAMPLES}"),
        *("--disable_tqdm", "--sample_steps=0", "--save_strategy=no", "--use_cpu"),
    ]
    if text_path is not None:
        arguments.append(f"--train_file={text_path}")
    torch.set_num_threads(1)
    with mock.patch("time.perf_counter", time.process_time), contextlib.redirect_stdout(io.StringIO()):
        if exit_code := hf_diffusion_lm_cli.main(arguments):
            raise RuntimeError(f"diffusion-lm {' '.join(arguments)} exited with code {exit_code}.")
    return json.loads(Path(output_directory, "all_results.json").read_text())["eval_nelbo"]


def train_default_recipe(case, time_fraction):
    with tempfile.TemporaryDirectory() as output_directory:
        seconds = case.dense_seconds * time_fraction
        return train_with_cli(
            output_directory, case.text_path, seconds, f"--tokenizer_name={case.tokenizer_name}", *DENSE_SHAPE_FLAGS
        )


def train_dense(case, learning_rate):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data_args = hd.DataArguments(
        train_file=case.text_path, tokenizer_name=case.tokenizer_name, validation_fraction=VALIDATION_FRACTION
    )
    data = hd.prepare_data(data_args)
    token_ids = torch.tensor(data.train.tokens).long()
    adapter = DenseAdapter(hd.DiffusionLMConfig.from_size("tiny", **data.settings))
    dense = adapter.dense
    optimizer = torch.optim.AdamW(dense.parameters(), weight_decay=0, fused=True)
    start_time = time.process_time()
    while (progress := (time.process_time() - start_time) / case.dense_seconds) < 1:
        optimizer.param_groups[0]["lr"] = learning_rate * min((progress + 1e-3) / DENSE_WARMUP_FRACTION, 1 - progress)
        offsets = torch.randint(len(token_ids) - LENGTH, (DENSE_BATCH_SIZE, 1))
        dense.loss(token_ids[offsets + torch.arange(LENGTH)]).backward()
        torch.nn.utils.clip_grad_norm_(dense.parameters(), 1.0)
        optimizer.step()
        dense.zero_grad()
    return hd.evaluate_nelbo(adapter, data.validation, NUM_EVALUATION_SAMPLES, seed=42, tokenizer=data.tokenizer).nelbo


def compare_recipes(cases, dense_learning_rates, time_fractions):
    """Tabulate bits per token: dense.py at each learning rate, and our recipe in each fraction of dense.py's time."""
    num_workers = torch.get_num_threads()
    dense_runs = [(case, learning_rate) for learning_rate in dense_learning_rates for case in cases]
    default_runs = [(case, time_fraction) for time_fraction in time_fractions for case in cases]
    nelbos = map_in_subprocesses(train_dense, dense_runs, num_workers)
    nelbos += map_in_subprocesses(train_default_recipe, default_runs, num_workers)
    cells = [f"{nelbo / math.log(2):.3f}" for nelbo in nelbos]
    rows = []
    for index, case in enumerate(cases):
        text_name = Path(case.text_path or "Python's documentation").name
        rows.append((text_name, case.tokenizer_name, f"{case.dense_seconds:,.0f} s", *cells[index :: len(cases)]))
    column_names = ["Text", "Tokenizer", "dense.py's time"]
    column_names += [f"dense.py at {learning_rate:g}" for learning_rate in dense_learning_rates]
    column_names += [f"Ours in {time_fraction:.0%} of the time" for time_fraction in time_fractions]
    return print_table(column_names, rows)


def run_benchmark(args):
    seconds = 10 if args.quick else 240
    cases = [Case(text_path, "char", seconds) for text_path in args.texts]
    if not args.quick:
        cases.append(Case(args.texts[-1], "bpe", seconds))
    table = compare_recipes(cases, [2e-3] if args.quick else [1e-3, 2e-3, 4e-3], time_fractions=[0.1, 0.2])
    return table + save_bar_chart(
        table,
        args.docs_directory,
        name="quality",
        title="NELBO in bits per token; lower is better",
        num_label_columns=2,
        value_columns=slice(3, None),
    )
