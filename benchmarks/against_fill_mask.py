"""The default pipeline against a plain loop on the same masked language model. Both unmask one token per step.

python benchmarks/against_fill_mask.py
"""

from functools import partial

import torch
import transformers
from timing import measure_seconds

from hf_diffusion_lm.pipelines.pipeline import DEFAULT_MODEL

SENTENCE = "The committee met on Tuesday to discuss the new budget, and"
SENTENCE_TOKEN_COUNT = 12


@torch.no_grad()
def fill_masks(model, tokenizer, text):
    input_ids = tokenizer(text, return_tensors="pt")["input_ids"]
    while (is_masked := input_ids[0] == tokenizer.mask_token_id).any():
        confidences, token_ids = model(input_ids).logits[0].softmax(-1).max(-1)
        position = (confidences * is_masked).argmax()
        input_ids[0, position] = token_ids[position]
    return tokenizer.decode(input_ids[0])


def main():
    pipe = transformers.pipeline("discrete-diffusion-generation")
    model = transformers.AutoModelForMaskedLM.from_pretrained(DEFAULT_MODEL)
    for num_sentences, num_masks in ((1, 8), (16, 16)):
        prompt = " ".join([SENTENCE] * num_sentences)
        loop_text = f"{prompt}{' [MASK]' * num_masks}."
        loop_seconds = measure_seconds(partial(fill_masks, model, pipe.tokenizer, loop_text), 3)
        pipeline_seconds = measure_seconds(partial(pipe, f"{prompt} [MASK*{num_masks}]."), 3)
        print(
            f"{SENTENCE_TOKEN_COUNT * num_sentences} tokens and {num_masks} masks: loop {loop_seconds:.2f} s, "
            f"pipeline {pipeline_seconds:.2f} s, speedup {loop_seconds / pipeline_seconds:.1f}"
        )


if __name__ == "__main__":
    main()
