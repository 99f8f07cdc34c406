"""What generation returns to its caller, to callbacks and to streamers."""

from dataclasses import dataclass

from torch import Tensor
from transformers.generation.streamers import BaseStreamer
from transformers.utils import ModelOutput


@dataclass
class DiffusionGenerationOutput(ModelOutput):
    """The result of `generate(return_dict_in_generate=True)`.

    Args:
        sequences (`Tensor` of shape `[batch_size, length]`): The token ids, prompt first.
        num_forward_passes (`int`): How often the network ran. A guided sequence and its contrast share one pass.
        tokens_per_forward (`Tensor` of shape `[batch_size]`): Each sequence's generated tokens, up to and including
            its EOS token, divided by `num_forward_passes`.
    """

    sequences: Tensor | None = None
    num_forward_passes: int | None = None
    tokens_per_forward: Tensor | None = None


@dataclass
class GenerationStep:
    """What a callback receives before the first step and after each step. All tensors are on the CPU.

    Args:
        step (`int`): The number of steps so far.
        ids (`Tensor` of shape `[batch_size, length]`): The current tokens.
        timesteps (`Tensor` of shape `[batch_size]`): The time in each sequence's current block; 0 once it is finished.
        editable (`Tensor` of shape `[batch_size, length]`): The generated positions.
        unsettled (`Tensor` of shape `[batch_size, length]`): The positions that may still change.
        visible (`Tensor` of shape `[batch_size, length]`): `False` at padding, after a sequence's end, and at the
            special tokens that close a sequence.
        sequence_indices (`Tensor` of shape `[batch_size]`): The index of each sequence in the call's output.
    """

    step: int
    ids: Tensor
    timesteps: Tensor
    editable: Tensor
    unsettled: Tensor
    visible: Tensor
    sequence_indices: Tensor | None = None


class StreamerCallback:
    """Sends a streamer the prompt, then each token once it is final, and the rest as a draft if it has `put_draft`.

    Args:
        streamer (`BaseStreamer`): One of transformers' streamers.
        sequence_count (`int`): The number of sequences in the call, which must be 1.
    """

    def __init__(self, streamer: BaseStreamer, sequence_count: int) -> None:
        if sequence_count > 1:
            raise ValueError(
                f"A streamer takes one sequence at a time, got {sequence_count}. A callback receives a whole batch."
            )
        self.streamer = streamer
        self.sent_count = 0

    def __call__(self, step: GenerationStep) -> None:
        ids = step.ids[step.visible]
        if step.step == 0:
            self.sent_count = int((step.editable[step.visible].cumsum(0) == 0).sum())
            self.streamer.put(ids[None, : self.sent_count])
        final_count = int((step.unsettled[step.visible].cumsum(0) == 0).sum())
        if final_count > self.sent_count:
            self.streamer.put(ids[self.sent_count : final_count])
            self.sent_count = final_count
        if final_count < len(ids) and hasattr(self.streamer, "put_draft"):
            self.streamer.put_draft(ids[final_count:])
