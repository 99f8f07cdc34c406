"""Measure the fraction of the words in a model's samples that occur in its training text."""

import argparse
import re

import transformers

import hf_diffusion_lm as hd


def split_words(text):
    return re.findall(r"[^\W\d_]+", text.lower())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("train_file", nargs="?", help="Default: Python's documentation, as in training.")
    parser.add_argument("--count", type=int, default=32, help="The number of samples. Default: 32.")
    args = parser.parse_args()
    pipe = transformers.pipeline("discrete-diffusion-generation", model=args.model)
    data = hd.prepare_data(hd.DataArguments(train_file=args.train_file))
    known_words = set(split_words(data.tokenizer.decode(data.train.tokens)))
    outputs = pipe(num_return_sequences=args.count, seed=0)
    words = [word for output in outputs for word in split_words(output["generated_text"])]
    known_count = sum(word in known_words for word in words)
    print(f"{known_count / max(len(words), 1):.1%} of {len(words):,} words occur in the training text.")


if __name__ == "__main__":
    main()
