"""Complete a training run's validation prompts, and count the completions that end with EOS or match exactly."""

import argparse

import transformers

import hf_diffusion_lm as hd


def has_room_for_eos(pipe, prompt, completion):
    config = pipe.model.config
    template_length = len(config.prefix_token_ids or ()) + len(config.suffix_token_ids or ())
    content_length = len(pipe.tokenizer.tokenize(prompt)) + len(pipe.tokenizer.tokenize(completion))
    return template_length + content_length < config.max_position_embeddings


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train_file", "prompt_column", "completion_column"):
        parser.add_argument(name)
    parser.add_argument("--validation_fraction", type=float, help="The value that training used.")
    parser.add_argument("--count", type=int, default=100, help="The maximum number of prompts. Default: 100.")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--sampler")
    parser.add_argument("--temperature", type=float)
    return parser.parse_args()


def main():
    args = parse_arguments()
    pipe = transformers.pipeline("discrete-diffusion-generation", model=args.model)
    data_args = hd.DataArguments(
        train_file=args.train_file,
        prompt_column=args.prompt_column,
        completion_column=args.completion_column,
        validation_fraction=args.validation_fraction,
    )
    validation_examples = hd.prepare_data(data_args, pipe.model).validation
    examples = [example for example in validation_examples if has_room_for_eos(pipe, example.prompt, example.text)]
    examples = examples[: args.count]
    outputs = pipe(
        [example.prompt for example in examples],
        return_full_text=False,
        infill=False,
        num_inference_steps=args.steps,
        sampler=args.sampler,
        temperature=args.temperature,
        seed=0,
    )
    pairs = [(example, output["generated_text"]) for example, (output,) in zip(examples, outputs, strict=True)]
    for example, completion in pairs[:3]:
        print(f"{example.prompt}\n-> {completion}\n")
    ended_count = sum(has_room_for_eos(pipe, example.prompt, completion) for example, completion in pairs)
    match_count = sum(completion == example.text for example, completion in pairs)
    print(f"Of {len(pairs)} completions, {ended_count} ended with EOS and {match_count} matched exactly.")


if __name__ == "__main__":
    main()
