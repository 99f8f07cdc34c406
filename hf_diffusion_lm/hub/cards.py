"""Model cards. Each ends with a digest of itself, so that one that a user has edited is known, and kept."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

CARD_FILE = "README.md"
_SEAL = "<!-- Written by hf_diffusion_lm, which replaces this card unless it has been edited. {} -->\n"
_METRICS = {
    "nelbo": "NELBO, nats a token",
    "nelbo_stderr": "Standard error of the NELBO",
    "perplexity": "Perplexity (upper bound)",
    "bits_per_byte": "Bits a byte (upper bound)",
}


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def _body(card: str) -> str:
    return card.rpartition(_SEAL[:20])[0]


def is_generated(card: str) -> bool:
    return _sealed(_body(card)) == card


def read(path: Path) -> str | None:
    return path.read_text(encoding="utf-8") if path.exists() else None


def save(card: str, folder: str | Path) -> None:
    path = Path(folder, CARD_FILE)
    if (present := read(path)) is None or is_generated(present):
        path.write_text(card, encoding="utf-8")


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(value: Any) -> str:
    """Inline code that no text can break out of, in a table or elsewhere."""
    text = " ".join(str(value).split()).replace("|", "\\|")
    fence, gap = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def _block(text: str) -> str:
    text = "".join(char if char.isprintable() or char in "\n\t" else " " for char in text)
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"


def renamed(card: str, name: str) -> str:
    """A generated card, with its title and usage snippet naming another repository."""
    text = re.sub(r"(?m)^# `.*$", lambda _: f"# {_code(name)}", _body(card), count=1)
    return _sealed(re.sub(r"(?m)^name = .*$", lambda _: f"name = {json.dumps(name)}", text, count=1))


def render(
    name: str,
    config: Any,
    parameters: int,
    *,
    has_tokenizer: bool = True,
    data: str | None = None,
    dataset_id: str | None = None,
    summary: Sequence[str] = (),
    base_model: str | None = None,
    results: Mapping[str, Any] | None = None,
    training: Mapping[str, Any] | None = None,
    samples: Sequence[str] = (),
) -> str:
    """`results` has the Trainer's `eval_` figures. `dataset_id` and `base_model` are names on the Hub."""
    figures = {key: value for key in _METRICS if (value := (results or {}).get(f"eval_{key}")) is not None}
    scores = [
        EvalResult(
            "text-generation",
            dataset_id or "custom",
            data or "custom",
            key,
            round(value, 5),
            metric_name=_METRICS[key],
            dataset_split="validation",
        )
        for key, value in figures.items()
    ]
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["discrete-diffusion", "hf_diffusion_lm", f"{config.process}-noise"],
        datasets=[dataset_id] if dataset_id else None,
        base_model=base_model,
        model_name=name if scores else None,
        eval_results=scores or None,
    )
    shape = f"{config.hidden_size} x {config.num_hidden_layers}"
    model = {
        "Process": config.process,
        "Noise schedule": config.noise_schedule,
        "Time": f"{config.num_train_timesteps} steps" if config.num_train_timesteps else "continuous",
        "Network": f"{(config.backbone or {}).get('model_type', 'transformer')}, {shape}, {parameters:,} parameters",
        "Vocabulary": f"{config.vocab_size:,} tokens",
        "Context": f"{config.max_position_embeddings:,} tokens",
        "Training loss": config.training_loss,
        **({"Blocks": f"{config.block_size:,} tokens"} if config.block_size else {}),
        **({"Classes": config.num_classes} if config.num_classes else {}),
    }
    card = ModelCard.from_template(
        metadata,
        template_path=str(Path(__file__).with_name("card.md")),
        title=_code(name),
        quoted_name=json.dumps(name),
        label=json.dumps(config.class_names[0]).replace("`", "\\x60") if config.class_names else None,
        has_tokenizer=has_tokenizer,
        context=config.max_position_embeddings,
        figures={_METRICS[key]: f"{value:.4f}" for key, value in figures.items()},
        model={key: _code(value) for key, value in model.items()},
        data=data and _code(data),
        summary=summary and _block("\n".join(summary)),
        training={key: _code(value) for key, value in (training or {}).items()},
        samples=[_block(sample) for sample in samples],
    )
    return _sealed(str(card).rstrip() + "\n\n")
