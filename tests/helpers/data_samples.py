"""Readers and tokenizers that the tests of `hf_diffusion_lm.data` share."""

from itertools import islice

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import hf_diffusion_lm as hd
from hf_diffusion_lm.data.arguments import ReadingArguments
from hf_diffusion_lm.data.encoding import decode
from hf_diffusion_lm.data.sources import FileSource

from .factories import make_sentences

CHATML_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SUBWORD_KINDS = ("byte_level", "metaspace", "prepend", "unigram")


def build_subword_tokenizer(kind, chat_template=CHATML_TEMPLATE):
    """A byte-level BPE, or one of the three layouts of converted SentencePiece models."""
    special_tokens = ["<unk>", "<s>", "</s>", "<mask>", "<|im_start|>", "<|im_end|>"]
    alphabet = [*map(chr, range(33, 127)), "\n", "▁"]
    options = {"vocab_size": 400, "special_tokens": special_tokens, "show_progress": False}
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "byte_level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(make_sentences(100), trainers.BpeTrainer(initial_alphabet=alphabet, **options))
    if kind == "prepend":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if kind == "unigram":
        vocabulary = backend.get_vocab()
        pieces = [(piece, 0.0 if piece in special_tokens else -5.0) for piece in sorted(vocabulary, key=vocabulary.get)]
        backend.model = models.Unigram(pieces, unk_id=0)
        backend.normalizer = normalizers.NFKC()
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **roles)


def make_chat(*contents):
    """Alternating user and assistant messages."""
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


def open_source(path, packing=None, **options):
    return FileSource(path, ReadingArguments(**options), packing)


def read_examples(path, packing=None, **options):
    return list(open_source(path, packing, **options).iter_examples())


def read_texts(path, packing=None, **options):
    return [example.text for example in read_examples(path, packing, **options)]


def prepare_file(path, seed=0, model=None, legacy_seed=None, **options):
    return hd.prepare_data(hd.DataArguments(train_file=path, **options), model, seed, legacy_seed=legacy_seed)


def decode_targets(data, count=None):
    """The scored text of each training sequence, or of the first `count` of a stream."""
    sequences = islice(data.train, count) if count else (data.train[index] for index in range(len(data.train)))
    return [decode(data.tokenizer, sequence["labels"][sequence["labels"] >= 0]) for sequence in sequences]


def decode_records(data, count=None):
    return [text.replace(data.tokenizer.eos_token, "") for text in decode_targets(data, count)]
