"""A backend for lm-evaluation-harness. Importing this module registers it as `diffusion-lm`.

`python -m hf_diffusion_lm.integrations.lm_eval` runs the harness's own command line with the backend registered.
"""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase
from transformers.utils import logging
from xxhash import xxh3_64_intdigest

try:
    # The harness registers its own backends only while its registry is empty.
    import lm_eval.models  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Task evaluation needs lm-evaluation-harness: pip install lm-eval") from error

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from .. import distributed
from ..data.chat_templates import trim_prompt
from ..data.encoding import count_unknown_tokens, decode, escape_special_tokens, get_special_tokens
from ..evaluation.continuations.mask_design import MIN_NUM_SAMPLES
from ..evaluation.continuations.scoring import (
    Continuation,
    ContinuationScore,
    build_generation_request,
    iter_continuation_scores,
)
from ..evaluation.sequences import resolve_tokenizer
from ..evaluation.stratification import MAX_SEED
from ..generation.configuration import validate_option_names
from ..models.modeling import DiffusionLM
from ..validation import MAX_BATCH_SIZE, validate_integer
from .lm_eval_loading import load_harness_model
from .lm_eval_results import RequestResult, TaskSummary, summarize_results
from .lm_eval_tokenizer import RequestTokenizer

logger = logging.get_logger(__name__)

T = TypeVar("T")

DEFAULT_BATCH_SIZE = 32
DEFAULT_NUM_SAMPLES = 32
MAX_NUM_SAMPLES = 2**12
_DEFAULT_MAX_GEN_TOKS = 256
_LOADING_OPTIONS = ("revision", "mask_token_id", "block_size", "attn_implementation")


@register_model("diffusion-lm")
class DiffusionHarnessLM(TemplateLM):
    """A discrete diffusion language model behind the harness's `LM` interface.

    A log-likelihood is the ELBO of the continuation given its context. Results do not depend on `batch_size`, on the
    order of requests or on the number of ranks, apart from floating-point rounding.

    Args:
        pretrained (`str` or `DiffusionLM`): A model, a `PeftModel` around one, a directory or a Hub id.
        tokenizer (`PreTrainedTokenizerBase`, *optional*): Defaults to the model's tokenizer.
        peft (`str`, *optional*): The directory or Hub id of a LoRA adapter for the model named by `pretrained`.
        device (`str`, *optional*): The device for a model that is loaded by name. Defaults to the accelerator.
        dtype (`str`, *optional*): The dtype for a model that is loaded by name. Defaults to the stored one.
        batch_size (`int` or `str`, *optional*, defaults to 32): Sequences in a forward pass. `"auto"` is the default.
        max_batch_size (`int`, *optional*): An upper limit for `batch_size="auto"`.
        max_length (`int`, *optional*): The number of tokens that a continuation's last token is conditioned on. Longer
            contexts are truncated from the left. Defaults to all that fit the model's training length.
        num_samples (`int`, *optional*, defaults to 32): The maximum number of noised copies of a continuation, or of
            each of its blocks. An absorbing model without time conditioning scores `L` tokens exactly if
            `2 ** L - 1 <= num_samples`.
        check_greedy (`bool`, *optional*, defaults to `True`): Compute `is_greedy`, which is otherwise `False`.
        seed (`int`, *optional*, defaults to 0): The seed of the noise and of generation.
        **options: `revision`, `mask_token_id`, `block_size` and `attn_implementation` for loading, and any option of
            `generate`, such as `num_inference_steps`. A task's generation arguments take precedence.

    Attributes:
        results (`list[RequestResult]`): One entry for each request so far, with its Monte Carlo standard error.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | DiffusionLM,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        peft: str | None = None,
        device: str | None = None,
        dtype: str | torch.dtype | None = None,
        batch_size: int | str = DEFAULT_BATCH_SIZE,
        max_batch_size: int | None = None,
        max_length: int | None = None,
        num_samples: int = DEFAULT_NUM_SAMPLES,
        check_greedy: bool = True,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(batch_size, str) and batch_size.startswith("auto"):
            batch_size = min(DEFAULT_BATCH_SIZE, max_batch_size or DEFAULT_BATCH_SIZE)
        # The harness's command line passes the batch size as a string.
        self.batch_size = int(batch_size)
        validate_integer("batch_size", self.batch_size, maximum=MAX_BATCH_SIZE)
        validate_integer("num_samples", num_samples, minimum=MIN_NUM_SAMPLES, maximum=MAX_NUM_SAMPLES)
        validate_integer("seed", seed, minimum=0, maximum=MAX_SEED)
        validate_option_names("DiffusionHarnessLM", options, _LOADING_OPTIONS)
        loading_options = {name: options.pop(name) for name in _LOADING_OPTIONS if name in options}
        self.model = load_harness_model(pretrained, peft, device, dtype, loading_options)
        tokenizer = resolve_tokenizer(self.model, tokenizer)
        if tokenizer is None:
            raise ValueError("The model has no tokenizer: pass tokenizer=.")
        self.tokenizer: PreTrainedTokenizerBase = tokenizer
        self.num_samples = num_samples
        self.check_greedy = check_greedy
        self.seed = seed
        self.generation_options = options
        self.results: list[RequestResult] = []
        self._gathered_count = 0
        self._request_tokenizer = RequestTokenizer(self.model.config, self.tokenizer, max_length)
        self._device = self.model.device
        self._rank = distributed.get_rank()
        self._world_size = distributed.get_world_size()

    @property
    def max_length(self) -> int:
        """The number of tokens that a continuation's last token can be conditioned on."""
        return self._request_tokenizer.max_length

    @property
    def eot_token_id(self) -> int | None:
        """The model's EOS token."""
        return self.model.config.eos_token_id

    @property
    def tokenizer_name(self) -> str:
        """A name for the harness's request cache, which changes with the chat template."""
        return f"{self.tokenizer.name_or_path.replace('/', '__')}-{self._derive_key(self.tokenizer.chat_template):x}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: object) -> list[int]:
        """Tokenize `string`. The model's prefix is added later, whatever `add_special_tokens` is."""
        return self._request_tokenizer.encode(string)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Render few-shot turns. Without `add_generation_prompt`, the last message is left open to be continued."""
        if self.tokenizer.chat_template is None:
            raise ValueError("apply_chat_template is set, but the model's tokenizer has no chat template.")
        return self.tokenizer.apply_chat_template(
            escape_special_tokens(self.tokenizer, chat_history),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """Return the ELBO of each `(context, continuation)` in nats, and whether greedy decoding produces it."""
        pairs = [(request.args, *self._encode_request(*request.args)) for request in requests]
        return self._loglikelihood_tokens(pairs, disable_tqdm=disable_tqdm, instances=requests)

    def _encode_request(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        context_ids, continuation_ids = self._encode_pair(context, continuation) if context else ([], [])
        # The harness's split is also empty if the continuation merges into the context's last token.
        return context_ids, continuation_ids or self.tok_encode(continuation)

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
        instances: Sequence[Instance] = (),
    ) -> list[tuple[float, bool]]:
        prompts = [self._request_tokenizer.build_scoring_prompt(context, len(ids)) for _, context, ids in requests]
        # With one key for all requests, the candidates of a question share noise even if their contexts differ.
        continuations = [
            Continuation(prompt.token_ids, tuple(ids), self.seed)
            for prompt, (_, _, ids) in zip(prompts, requests, strict=True)
        ]

        def cache_score(index: int, score: ContinuationScore) -> None:
            self.cache_hook.add_partial("loglikelihood", requests[index][0], (score.log_prob, score.is_greedy))

        scores = self._score_continuations(continuations, self.check_greedy, disable_tqdm, cache_score)
        self._record_results(
            instances,
            (
                {
                    "log_prob": score.log_prob,
                    "stderr": score.stderr,
                    "is_greedy": score.is_greedy,
                    "num_truncated_tokens": prompt.num_truncated_tokens,
                    "num_unknown_tokens": count_unknown_tokens(self.tokenizer, prompt.token_ids + tuple(ids)),
                }
                for score, prompt, (_, _, ids) in zip(scores, prompts, requests, strict=True)
            ),
        )
        return [(score.log_prob, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Return the ELBO of each whole text in nats, summed over the harness's windows."""
        documents = [self.tok_encode(request.args[0]) for request in requests]
        continuations = []
        document_indices = []
        for index, token_ids in enumerate(documents):
            # `None` stands for the prefix, which `build_scoring_prompt` adds and which can be empty.
            windows = get_rolling_token_windows(token_ids, None, self._request_tokenizer.max_continuation_length, 1)
            for context_ids, window_ids in map(make_disjoint_window, windows):
                context_ids = [token_id for token_id in context_ids if token_id is not None]
                prompt = self._request_tokenizer.build_scoring_prompt(context_ids, len(window_ids))
                # Independent noise lets the errors of different windows cancel.
                continuations.append(Continuation(prompt.token_ids, tuple(window_ids), self._derive_key(window_ids)))
                document_indices.append(index)

        log_probs = [0.0] * len(requests)
        # Equal windows get equal noise, so their errors add linearly.
        errors: list[dict[int, float]] = [defaultdict(float) for _ in requests]
        scores = self._score_continuations(continuations, False, disable_tqdm)
        for index, continuation, score in zip(document_indices, continuations, scores, strict=True):
            log_probs[index] += score.log_prob
            errors[index][continuation.noise_key] += score.stderr
        for request, log_prob in zip(requests, log_probs, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, log_prob)
        self._record_results(
            requests,
            (
                {
                    "log_prob": log_prob,
                    "stderr": math.hypot(*document_errors.values()),
                    "num_unknown_tokens": count_unknown_tokens(self.tokenizer, token_ids),
                }
                for log_prob, document_errors, token_ids in zip(log_probs, errors, documents, strict=True)
            ),
        )
        return log_probs

    def _score_continuations(
        self,
        continuations: Sequence[Continuation],
        check_greedy: bool,
        disable_tqdm: bool,
        on_score: Callable[[int, ContinuationScore], None] | None = None,
    ) -> list[ContinuationScore]:
        # An empty continuation has probability 1.
        scores = [ContinuationScore(0.0, 0.0, True)] * len(continuations)
        indices = [index for index, continuation in enumerate(continuations) if continuation.token_ids]
        finished = iter_continuation_scores(
            self.model, [continuations[index] for index in indices], self.num_samples, self.batch_size, check_greedy
        )
        for index, score in tqdm(finished, "Scoring", len(indices), leave=False, disable=disable_tqdm or self.rank > 0):
            scores[indices[index]] = score
            if on_score is not None:
                on_score(indices[index], score)
        return scores

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Continue each `(context, generation arguments)` up to its first stop string, with continuous batching."""
        groups: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True, default=repr)].append(index)
        results: dict[int, RequestResult] = {}
        with tqdm(desc="Generating", total=len(requests), leave=False, disable=disable_tqdm or self.rank > 0) as bar:
            for indices in groups.values():
                for index, result in self._generate_group([requests[index] for index in indices]):
                    results[indices[index]] = result
                    self.cache_hook.add_partial("generate_until", requests[indices[index]].args, result["text"])
                    bar.update()
        self._record_results(requests, (results[index] for index in range(len(requests))))
        return [results[index]["text"] for index in range(len(requests))]

    def _generate_group(self, requests: Sequence[Instance]) -> Iterable[tuple[int, RequestResult]]:
        """Yield the index and the result of each request as it finishes. All have the same generation arguments."""
        options = self._resolve_generation_options(requests[0].args[1])
        max_new_tokens = options.pop("max_gen_toks")
        stop_strings = [text for text in options.pop("until") if text]
        special_tokens = get_special_tokens(self.tokenizer)
        eos_token_ids = [special_tokens[text] for text in stop_strings if text in special_tokens]
        eos_token_ids += self.model.generation_config.overridden(**options).end_markers
        options["eos_token_id"] = eos_token_ids or None

        contexts = [request.args[0] for request in requests]
        # A model that was trained on records learned a prompt's last space as part of the first generated token.
        trimmed_contexts = (
            [trim_prompt(self.tokenizer, text) for text in contexts] if self.model.config.records else contexts
        )
        prompts = [
            self._request_tokenizer.build_generation_prompt(self.tok_encode(context), max_new_tokens)
            for context in trimmed_contexts
        ]
        # The harness repeats a request to draw several samples, so each repetition gets its own seed.
        repetitions: Counter[int] = Counter()
        seeds = []
        for request, context in zip(requests, contexts, strict=True):
            seeds.append(self._derive_key([context, repetitions[id(request)]]))
            repetitions[id(request)] += 1

        batches = self.model.iter_generate_batch(
            [
                build_generation_request(self.model, prompt.token_ids, max_new_tokens, stop_strings or None)
                for prompt in prompts
            ],
            max_batch_size=self.batch_size,
            seed=seeds,
            tokenizer=self.tokenizer,
            **options,
        )
        special_ids = set(special_tokens.values())
        for index, output in (item for batch in batches for item in batch):
            prompt = prompts[index]
            token_ids = output.tolist()[len(prompt.token_ids) :][:max_new_tokens]
            text = decode(self.tokenizer, [token_id for token_id in token_ids if token_id not in special_ids])
            if trimmed_contexts[index] != contexts[index]:
                text = text.removeprefix(" ")
            yield (
                index,
                {
                    "text": postprocess_generated_text(text, stop_strings, None),
                    "num_truncated_tokens": prompt.num_truncated_tokens,
                    "num_unknown_tokens": count_unknown_tokens(self.tokenizer, prompt.token_ids + tuple(token_ids)),
                },
            )

    def _resolve_generation_options(self, task_options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options of `generate`, plus the harness's `until` and `max_gen_toks`."""
        options = dict(self.generation_options)
        default_length = options.pop("max_new_tokens", min(_DEFAULT_MAX_GEN_TOKS, self.max_length // 2))
        options = dict(normalize_gen_kwargs(options | dict(task_options), default_length))
        # The temperature is always explicit, so that a model's saved default does not change a benchmark.
        options["temperature"] = options.get("temperature", 1.0) if options.pop("do_sample") else 0.0
        options["until"] = [*options["until"], *(options.pop("stop_strings", None) or ())]
        has_sampler = options.get("sampler") or self.model.generation_config.sampler
        if options["temperature"] == 0 and self.model.process.is_absorbing and not has_sampler:
            options["sampler"] = "confidence"
        return options

    def _derive_key(self, content: object) -> int:
        """Return an RNG key that depends only on the seed and on `content`."""
        return xxh3_64_intdigest(json.dumps(content).encode(), self.seed) & MAX_SEED

    def _record_results(self, requests: Sequence[Instance], results: Iterable[RequestResult]) -> None:
        # The harness pads ranks to equal lengths by repeating an instance.
        new_results: dict[int, RequestResult] = {}
        for request, result in zip(requests, results, strict=False):
            identity: RequestResult = {"task": request.task_name, "doc_id": request.doc_id, "index": request.idx}
            new_results.setdefault(id(request), identity | {"num_truncated_tokens": 0} | result)
        self.results += new_results.values()
        if truncated_count := sum(result["num_truncated_tokens"] > 0 for result in new_results.values()):
            logger.warning(
                f"{truncated_count:,} contexts were truncated from the left to max_length={self.max_length}."
            )
        if unknown_count := sum(result["num_unknown_tokens"] for result in new_results.values()):
            logger.warning(f"The requests have {unknown_count:,} unknown tokens, so their scores are not bounds.")

    def get_task_summaries(self) -> dict[str | None, TaskSummary]:
        """Return each task's Monte Carlo error, and its counts of truncated requests and unknown tokens."""
        return summarize_results(self.results)

    def get_model_info(self) -> dict[str, object]:
        """Return the entries that the harness adds to the `config` of its results."""
        return {
            "num_samples": self.num_samples,
            "max_length": self.max_length,
            "diffusion_lm": self.get_task_summaries(),
        }

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenate `tensor` over the ranks."""
        return torch.cat([torch.atleast_1d(part) for part in distributed.all_gather_object(tensor.cpu())])

    def gather_object(self, obj: T, dst: int = 0) -> list[T] | None:
        """Return every rank's `obj` on rank `dst`, and `None` on the others."""
        objects = distributed.all_gather_object(obj)
        return objects if self.rank == dst else None

    def barrier(self) -> None:
        """Synchronize the ranks by exchanging their new `results`. The harness calls this after each request type."""
        parts = distributed.all_gather_object(self.results[self._gathered_count :])
        self.results[self._gathered_count :] = [result for part in parts for result in part]
        self._gathered_count = len(self.results)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
