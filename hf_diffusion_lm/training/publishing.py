"""`PublishingTrainer`: samples, the model card and pushes to the Hub."""

import copy
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

from huggingface_hub import CommitInfo
from transformers.utils import logging

from .. import distributed
from ..data.examples import Example
from ..hub import cards
from ..hub.push import prepare_repository, push_directory
from .arguments import DiffusionTrainingArguments
from .checkpointing import CheckpointingTrainer
from .lora import is_peft_model, load_merged_model
from .sampling import iter_samples
from .weights import save_model_files

logger = logging.get_logger(__name__)

_CARD_SAMPLE_COUNT = 3
_CARD_ARGUMENTS = (
    *("optim", "lr_scheduler_type", "learning_rate", "weight_decay", "warmup_steps", "gradient_accumulation_steps"),
    *("bf16", "use_ema", "seed"),
)


def get_hub_options(args: DiffusionTrainingArguments) -> dict[str, Any]:
    """Return the `repo_id`, `private`, `token` and `revision` that `args` specify."""
    return {
        "repo_id": args.hub_model_id or Path(args.output_dir).absolute().name,
        "private": args.hub_private_repo,
        "token": args.hub_token,
        "revision": args.hub_revision,
    }


@contextmanager
def explain_push_failure(directory: str, hub_options: Mapping[str, Any]) -> Iterator[None]:
    """Turn a failed upload into an `OSError` that gives the command to retry it."""
    try:
        yield
    except TypeError:
        raise
    except Exception as error:
        command = ["diffusion-lm", "push", directory, hub_options["repo_id"]]
        if hub_options["private"]:
            command.append("--private")
        if hub_options["revision"]:
            command += ["--revision", hub_options["revision"]]
        message = f"The push failed: {error}\nThe model is saved in {directory}. To retry:\n  {shlex.join(command)}"
        raise OSError(message) from error


class PublishingTrainer(CheckpointingTrainer):
    """Replaces the Hub methods of `transformers.Trainer`, which overwrite README.md and upload the whole directory.

    Attributes:
        card_options (`Mapping`): Further arguments of `render_card`, such as `dataset_id` and `base_model`.
    """

    card_options: Mapping[str, Any] = MappingProxyType({})
    # Set by `init_hf_repo`, so that later pushes use the same token and visibility.
    _hub_overrides: Mapping[str, object] = MappingProxyType({})

    def samples(self, count: int) -> list[str]:
        """Return `count` seeded samples from the EMA weights, using the validation data's prompts and labels."""
        return list(self.iter_samples(count))

    def iter_samples(self, count: int, *, timeout: float | None = None) -> Iterator[str]:
        """Yield the result of `samples` one at a time, and stop after `timeout` seconds."""
        tokenizer = self.get_tokenizer()
        if tokenizer is None:
            return
        rows = self.eval_dataset if isinstance(self.eval_dataset, list) else []
        examples = [row for row in rows if isinstance(row, Example)]
        with self.use_ema_weights():
            yield from iter_samples(self.model, tokenizer, examples, count, timeout=timeout, is_sharded=self.is_sharded)

    def create_model_card(self, model_name: str | None = None, **options: object) -> None:
        """Write README.md in `args.output_dir`, unless that holds an edited card or the user's own README.

        Args:
            model_name (`str`, *optional*): The title. Defaults to the repository's name.
            options: Arguments of `render_card`. The card has samples only if they are given here, or with
                `args.card_samples`.
        """
        if self.args.card_samples and "samples" not in options:
            options["samples"] = self.samples(_CARD_SAMPLE_COUNT)
        if self.is_world_process_zero():
            Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
            cards.save_card(self.render_model_card(model_name, **options), self.args.output_dir)

    def get_training_settings(self) -> dict[str, object]:
        """Return the hyperparameters that the model card lists."""
        args = self.args
        settings: dict[str, object] = {
            "steps": f"{self.state.global_step:,}",
            "minutes": f"{self.time_budget.elapsed_seconds / 60:.1f}",
            "hardware": f"{args.world_size} x {args.device.type}" + (", sharded" if self.is_sharded else ""),
            "sequences per step": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        }
        argument_values = args.to_dict()
        return settings | {name: argument_values[name] for name in _CARD_ARGUMENTS}

    def render_model_card(self, model_name: str | None = None, **options: Any) -> str:
        """Return the text that `create_model_card` writes. It has samples only if `options` include them."""
        args = self.args
        config = self.model.config
        evaluations = [entry for entry in self.state.log_history if "eval_nelbo" in entry]
        defaults: dict[str, Any] = {
            "has_tokenizer": self.get_tokenizer() is not None,
            "results": evaluations[-1] if evaluations else None,
            "training_settings": self.get_training_settings(),
            "example_label": config.class_names[0] if args.card_samples and config.class_names else None,
        }
        name = model_name or self._get_hub_options()["repo_id"]
        return cards.render_card(
            name, config, self.model.num_parameters(), **defaults | {**self.card_options} | options
        )

    def _get_hub_options(self) -> dict[str, Any]:
        return get_hub_options(self.args) | dict(self._hub_overrides)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository and check write access. `token` and `private` override `args`, for later pushes too."""
        overrides = {name: value for name, value in (("token", token), ("private", private)) if value is not None}
        self._hub_overrides = {**self._hub_overrides, **overrides}
        self.push_in_progress = None
        if self.is_world_process_zero():
            self.hub_model_id = prepare_repository(**self._get_hub_options())

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model. With `args.push_to_hub`, also push it."""
        super().save_model(output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def push_to_hub(self, commit_message: str = "End of training", **options: Any) -> CommitInfo | None:
        """Save the model and its card in `args.output_dir`, and upload them. A LoRA adapter is uploaded merged.

        Args:
            commit_message (`str`): The commit's title.
            options: Arguments of `push_directory`, such as `revision` or `create_pr`.

        Returns:
            `CommitInfo`: The commit on rank 0, and None on other ranks.
        """
        directory = self.args.output_dir
        self.save_model(_internal_call=True)
        self.create_model_card()
        if distributed.get_rank() != 0:
            return None
        options = self._get_hub_options() | options
        with explain_push_failure(directory, options):
            return self._upload_model(Path(directory), commit_message=commit_message, **options)

    def _on_checkpoint_written(self, checkpoint: Path) -> None:
        if self.args.push_to_hub and self.args.hub_strategy == "every_save" and self.is_world_process_zero():
            message = f"Training, step {self.state.global_step}"
            try:
                self._upload_model(checkpoint, commit_message=message, **self._get_hub_options())
            except Exception as error:  # a network failure must not end the run
                logger.warning("Pushing %s failed, and training continues: %s", checkpoint, error)

    def _upload_model(self, directory: Path, **options: Any) -> CommitInfo:
        card = cards.read_card(directory) or self.render_model_card()
        if not is_peft_model(self.model):
            return push_directory(directory, card=card, **options)
        # `directory` holds only an adapter, and a repository must be loadable by itself.
        if self.is_sharded or getattr(self.model, "is_quantized", False):
            merged_model = load_merged_model(directory)
        else:
            with self.use_ema_weights():
                merged_model = copy.deepcopy(self.model).merge_and_unload()
        with tempfile.TemporaryDirectory() as merged_directory:
            save_model_files(merged_model, self.get_tokenizer(), Path(merged_directory))
            return push_directory(merged_directory, card=card, **options)
