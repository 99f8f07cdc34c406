"""The measurements of on_gpu.py. Each one runs in its own process and returns a dictionary of numbers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from dense import Dense, Shape
from timing import measure_seconds
from workloads import CASES, build_model, build_sampling_workload, build_training_workload, run_trainer

import hf_diffusion_lm as hd

BLOCK_SIZE = 16
TOKENS_PER_STEP = 4
NUM_WARMUP_CALLS = 4  # CUDA graphs are recorded on the second call, and each bucket size records its own.


@dataclass
class Settings:
    """Sizes of the measurements. `wait_for_device` blocks until no other measurement is running."""

    wait_for_device: Callable[[], None]
    device: str = "cuda"
    shape: Shape = Shape("absorbing", 768, 12, 12, 50_258, 1024)  # noqa: RUF009  (Shape is frozen)
    matmul_size: int = 8192
    training_batch_size: int = 32
    num_sampling_steps: int = 64
    num_new_tokens: int = 256
    num_training_steps: int = 10
    num_trainer_steps: int = 100
    compile_backend: str = "inductor"
    compile_mode: str | None = "reduce-overhead"


SMOKE_FIELDS = {
    "device": "cpu",
    "shape": Shape("absorbing", 32, 1, 2, 100, 64),
    "matmul_size": 64,
    "training_batch_size": 2,
    "num_sampling_steps": 4,
    "num_new_tokens": 32,
    "num_training_steps": 2,
    "num_trainer_steps": 2,
    "compile_backend": "eager",
    "compile_mode": None,
}


class CompiledDense(Dense):
    """dense.py's absorbing loss, tuned: compiled layers, a vocabulary aligned to 64, and a fused cross-entropy."""

    def __init__(self, shape, backend):
        super().__init__(replace(shape, vocab=shape.vocab + -shape.vocab % 64))
        for layer in self.layers:
            layer.compile(backend=backend, dynamic=False)
        self.compute_head_loss = torch.compile(self._compute_head_loss, backend=backend, dynamic=False)

    def _compute_head_loss(self, hidden_states, labels, weights):
        logits = self.head(self.norm(hidden_states))
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return (losses.view_as(weights) * weights).mean()

    def loss(self, input_ids):
        device = input_ids.device
        mask_rates = torch.empty(len(input_ids), 1, device=device).uniform_(1e-3, 1)
        is_masked = torch.rand(input_ids.shape, device=device) < mask_rates
        num_frequencies = self.shape.width // self.shape.heads // 2
        frequencies = 1e4 ** (-torch.arange(num_frequencies, device=device) / num_frequencies)
        angles = torch.outer(torch.arange(input_ids.shape[1], device=device), frequencies)
        condition = F.silu(self.time(torch.zeros_like(mask_rates)))
        hidden_states = self.embed(input_ids.masked_fill(is_masked, self.mask))
        for layer in self.layers:
            hidden_states = layer(hidden_states, condition, angles)
        return self.compute_head_loss(hidden_states, input_ids, is_masked / mask_rates)


def build_variant(settings, variant, **config_fields):
    """Build a baseline ("dense", "dense_compiled") or a `DiffusionLM` ("eager", "layers", "static") on the device."""
    with torch.device(settings.device):
        if variant == "dense":
            return Dense(settings.shape)
        if variant == "dense_compiled":
            return CompiledDense(settings.shape, settings.compile_backend)
    model = build_model(settings.shape, **config_fields).to(settings.device)
    if variant == "layers":
        model.compile(backend=settings.compile_backend)
    if variant == "static":
        model.compile(static_shapes=True, backend=settings.compile_backend, mode=settings.compile_mode)
    return model


def measure_workload(settings, workload, is_compiled, num_calls=1):
    """Return the median time per call over three runs of `num_calls` calls, without synchronizing between calls."""

    def call_repeatedly():
        for _ in range(num_calls):
            workload()

    results = {}
    if is_compiled:  # Compilation is bound by the CPU, so it overlaps with that of the other measurements.
        start_time = time.perf_counter()
        for _ in range(NUM_WARMUP_CALLS):
            workload()
        results["warmup_seconds"] = time.perf_counter() - start_time
        torch.cuda.empty_cache()
    settings.wait_for_device()
    measure_seconds(call_repeatedly)
    results["seconds"] = measure_seconds(call_repeatedly, 3) / num_calls
    if settings.device == "cuda":
        results["peak_megabytes"] = torch.cuda.max_memory_allocated() / 2**20
    return results


def measure_matmul(settings):
    size = settings.matmul_size
    left, right = torch.randn(2, size, size, device=settings.device, dtype=torch.bfloat16)
    return measure_workload(settings, partial(torch.mm, left, right), False, 20) | {"flops": 2 * size**3}


def count_training_flops(shape, batch_size):
    """Count the matmul and attention FLOPs that a step requires when half of the tokens are masked."""
    attention_flops = 4 * shape.length * shape.width
    qkv_flops = 6 * shape.width**2
    output_and_mlp_flops = 18 * shape.width**2
    head_flops = 2 * shape.width * shape.vocab
    # The head, and the last layer's output projection and MLP, run on the masked tokens only.
    forward_flops = shape.layers * (attention_flops + qkv_flops) + (shape.layers - 0.5) * output_and_mlp_flops
    return 3 * (forward_flops + head_flops / 2) * batch_size * shape.length


def measure_training(settings, variant):
    """Measure loss, gradient and a fused AdamW update under bf16 autocast."""
    model = build_variant(settings, variant).train()
    compute_gradient = build_training_workload(model, settings.shape, settings.training_batch_size, bf16=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def run_training_step():
        compute_gradient()
        optimizer.step()

    is_compiled = variant not in ("dense", "eager")
    results = measure_workload(settings, run_training_step, is_compiled, settings.num_training_steps)
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise FloatingPointError(f"Training variant {variant!r} produced non-finite weights.")
    return results | {"flops": count_training_flops(settings.shape, settings.training_batch_size)}


def measure_sampling(settings, variant, batch_size):
    """Measure full-length ancestral sampling with bf16 weights."""
    model = build_variant(settings, variant).bfloat16().eval()
    workload = build_sampling_workload(model, batch_size, settings.num_sampling_steps)
    if variant == "dense":  # Its timesteps and rotary angles are float32.
        workload = torch.autocast(settings.device, torch.bfloat16)(workload)
    return measure_workload(settings, workload, variant == "static")


def measure_block_sampling(settings, variant):
    model = build_variant(settings, variant, block_size=BLOCK_SIZE).bfloat16().eval()
    num_steps = settings.num_new_tokens // TOKENS_PER_STEP
    workload = build_sampling_workload(model, 1, num_steps, max_new_tokens=settings.num_new_tokens)
    return measure_workload(settings, workload, variant == "static")


def measure_gpt2(settings, cache_implementation):
    """Measure GPT-2 sampling from the full vocabulary. On CUDA, transformers compiles it if its cache is static."""
    shape = settings.shape
    config = transformers.GPT2Config(
        vocab_size=shape.vocab,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = transformers.GPT2LMHeadModel(config).to(settings.device, torch.bfloat16).eval()
    workload = partial(
        model.generate,
        torch.ones(1, 1, dtype=torch.long, device=settings.device),
        do_sample=True,
        top_k=0,
        pad_token_id=0,
        max_new_tokens=settings.num_new_tokens,
        cache_implementation=cache_implementation,
    )
    return measure_workload(settings, workload, cache_implementation == "static")


class StepTimer(transformers.TrainerCallback):
    """Times the second half of a run. The first half is warm-up."""

    def __init__(self, settings):
        self.settings = settings
        self.timestamps = []

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.settings.num_trainer_steps:
            self.settings.wait_for_device()
        if state.global_step % self.settings.num_trainer_steps == 0:
            torch.get_device_module(self.settings.device).synchronize()
            self.timestamps.append(time.perf_counter())


def measure_trainer(settings, is_compiled):
    """Measure `DiffusionTrainer` with its default arguments, on the default character model."""
    shape = CASES["characters"][0].shape
    config = hd.DiffusionLMConfig.from_size(
        "tiny", vocab_size=shape.vocab, max_position_embeddings=shape.length, training_loss="cross_entropy"
    )
    num_steps = 2 * settings.num_trainer_steps
    input_ids = torch.randint(shape.vocab - 1, (num_steps * settings.training_batch_size, shape.length))
    options = {"max_steps": num_steps, "per_device_train_batch_size": settings.training_batch_size}
    if is_compiled:
        options["torch_compile"] = True
        options["torch_compile_backend"] = settings.compile_backend
        options["torch_compile_mode"] = settings.compile_mode
    timer = StepTimer(settings)
    run_trainer(hd.DiffusionLM(config), input_ids, [timer], use_cpu=settings.device == "cpu", **options)
    start_time, end_time = timer.timestamps
    return {"seconds": (end_time - start_time) / settings.num_trainer_steps}


def get_environment(settings):
    settings.wait_for_device()
    device_name = torch.cuda.get_device_name() if settings.device == "cuda" else "CPU"
    return {"device": device_name, "torch": torch.__version__, "transformers": transformers.__version__}
