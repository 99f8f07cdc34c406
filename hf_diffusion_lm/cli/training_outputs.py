"""Saving and pushing the result of a training command."""

from pathlib import Path

from .. import distributed
from ..hub.push import push_directory
from ..pipelines.console import print_on_main_process
from ..training.arguments import DiffusionTrainingArguments
from ..training.lora import is_peft_model, load_merged_model
from ..training.output_directory import write_files_atomically
from ..training.publishing import explain_push_failure, get_hub_options
from ..training.trainer import DiffusionTrainer
from ..training.weights import save_model_files
from .training_run import ADAPTER_DIRECTORY


def save_trained_model(trainer: DiffusionTrainer) -> None:
    """Save the model in the output directory. Under LoRA, save the merged model there, and the adapter below it."""
    trainer.args.push_to_hub = False  # `push_output_directory` pushes once the results and the card exist
    if is_peft_model(trainer.model):
        _save_adapter_and_merged_model(trainer)
    else:
        trainer.save_model()


def _save_adapter_and_merged_model(trainer: DiffusionTrainer) -> None:
    adapter_directory = Path(trainer.args.output_dir, ADAPTER_DIRECTORY)
    trainer.save_model(str(adapter_directory))
    if not trainer.is_sharded and not getattr(trainer.model, "is_quantized", False):
        trainer.model = trainer.model.merge_and_unload()
        trainer.save_model()
        return

    def save_merged_model() -> None:
        with write_files_atomically(trainer.args.output_dir) as staging_directory:
            save_model_files(load_merged_model(adapter_directory), trainer.get_tokenizer(), staging_directory)

    distributed.call_on_main_process(save_merged_model)


def push_output_directory(args: DiffusionTrainingArguments, trainer: DiffusionTrainer | None) -> None:
    """Push the saved model if `args.push_to_hub` is set. `trainer` is None if an earlier command finished the run."""
    if args.push_to_hub and args.process_index == 0:
        hub_options = get_hub_options(args)
        card = None if trainer is None else trainer.render_model_card()  # used if README.md is the user's own
        with explain_push_failure(args.output_dir, hub_options):
            commit = push_directory(args.output_dir, commit_message="End of training", card=card, **hub_options)
        print_on_main_process(f"Pushed: {commit.commit_url}")
