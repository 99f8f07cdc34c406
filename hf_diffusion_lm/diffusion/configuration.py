"""`ProcessConfig`: the fields that define a noising process, and the registries of processes and schedules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices import CPU, get_float64_device, to_cpu
from ..registry import Registry
from ..validation import MAX_VOCAB_SIZE, validate_choice, validate_integer, validate_number
from . import schedules
from .interpolating import AbsorbingProcess, InterpolatingProcess
from .matrix import RateMatrixProcess, StepMatrixProcess
from .process import Process
from .rate_matrices import build_rate_matrix, validate_matrix_vocab_size
from .schedules import Schedule

MATRIX_FIELDS = ("rate_matrix", "transition_matrices")
MAX_STEPS = 1_000_000
MAX_TRANSITION_ENTRIES = 2**28

# The built-in processes that read each optional field.
_FIELD_PROCESSES = {
    "prior": ("marginal", "matrix"),
    "rate_matrix": ("matrix",),
    "transition_matrices": ("matrix",),
    "max_sigma": ("matrix",),
}


class _DerivedState:
    """Declares a slot, which keeps derived objects out of the `__dict__` that transformers serializes."""

    __slots__ = ("_derived",)
    _derived: "_Derived | None"


@dataclass
class _Derived:
    """What is computed from the fields of a valid config."""

    schedule: Schedule | None = None
    processes: dict[torch.device, Process] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False)
class ProcessConfig(_DerivedState):
    """The fields that define a noising process. `DiffusionLMConfig` inherits them, and a scheduler holds them.

    Assigning to a field discards the cached process, so an edit takes effect at the next call.

    Args:
        vocab_size (`int`): The number of tokens, including the mask token.
        process (`str`, defaults to `"absorbing"`): `"absorbing"` (MDLM), `"uniform"` (UDLM), `"marginal"`, `"matrix"`
            (D3PM), or a name given to `register_process`.
        mask_token_id (`int`, *optional*): The mask token, which is never predicted. Required for absorbing noise.
        excluded_token_ids (`list[int]`, *optional*): Other ids that are never predicted.
        noise_schedule (`str`, defaults to `"linear"`): `"linear"`, `"cosine"`, `"polynomial"`,
            `"mutual_information"`, or a name given to `register_noise_schedule`.
        schedule_power (`float`, defaults to 2.0): The exponent of the polynomial schedule.
        schedule_levels (`list[float]`, *optional*): The table of the mutual-information schedule.
        num_train_timesteps (`int`, *optional*): The number of steps `T`. `None` means continuous time.
        logits_kind (`str`, defaults to `"posterior"`): Whether the predicted probabilities replace `x` in the
            posterior (`"posterior"`), or are `p(x | z_t)` (`"denoiser"`).
        prior (`list[float]`, *optional*): The distribution at `t = 1`, for marginal and matrix noise.
        max_sigma (`float`, *optional*): Stops a rate matrix `G` at `exp(max_sigma G)`.
        rate_matrix (`Tensor` of shape `[vocab_size, vocab_size]`, *optional*): Rows are source states and sum to 0.
        transition_matrices (`Tensor` of shape `[T, vocab_size, vocab_size]`, *optional*): Rows sum to 1.
    """

    vocab_size: int
    process: str = "absorbing"
    mask_token_id: int | None = None
    excluded_token_ids: list[int] | None = None
    noise_schedule: str = "linear"
    schedule_power: float = 2.0
    schedule_levels: list[float] | None = None
    num_train_timesteps: int | None = None
    logits_kind: str = "posterior"
    prior: list[float] | None = None
    max_sigma: float | None = None
    rate_matrix: Tensor | None = field(default=None, repr=False)
    transition_matrices: Tensor | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.validate_process()

    def __setattr__(self, name: str, value: object) -> None:
        if name in PROCESS_FIELDS:
            super().__setattr__("_derived", None)
        super().__setattr__(name, value)

    def get_process_fields(self) -> dict[str, Any]:
        """Return the fields that define the process, by name."""
        return {name: getattr(self, name) for name in PROCESS_FIELDS}

    def get_excluded_token_ids(self) -> list[int]:
        """Return the sorted ids that are never predicted, including the mask token."""
        self.validate_process()
        return self.excluded_token_ids or []

    def validate_process(self) -> _Derived:
        """Validate and normalize the process fields, unless they are unchanged since the last call."""
        if self._derived is not None:
            return self._derived
        validate_integer("vocab_size", self.vocab_size, 2, MAX_VOCAB_SIZE)
        PROCESSES.resolve(self.process)
        validate_choice("logits_kind", self.logits_kind, ("posterior", "denoiser"))
        self._validate_excluded_tokens()
        self._validate_prior()
        self._validate_matrices()
        self._validate_schedule()
        self._derived = _Derived()
        return self._derived

    def _validate_excluded_tokens(self) -> None:
        if self.process == "absorbing" and self.mask_token_id is None:
            raise ValueError("process='absorbing' requires mask_token_id.")
        excluded_token_ids = set(self.excluded_token_ids or ())
        for token_id in excluded_token_ids:
            validate_integer("Each of excluded_token_ids", token_id, 0, self.vocab_size - 1)
        if self.mask_token_id is not None:
            validate_integer("mask_token_id", self.mask_token_id, 0, self.vocab_size - 1)
            excluded_token_ids.add(self.mask_token_id)
        if len(excluded_token_ids) == self.vocab_size:
            raise ValueError("excluded_token_ids leaves no token to predict.")
        self.excluded_token_ids = sorted(excluded_token_ids)

    def _validate_prior(self) -> None:
        for name, processes in _FIELD_PROCESSES.items():
            if (
                getattr(self, name) is not None
                and PROCESSES.is_built_in(self.process)
                and self.process not in processes
            ):
                raise ValueError(f"{name} belongs to process={processes[0]!r}, not to {self.process!r}.")
        if self.process == "marginal" and self.prior is None:
            raise ValueError("process='marginal' requires prior, a probability for each token.")
        if self.prior is not None:
            _normalize_table("prior", self.prior, [self.vocab_size], row_sum=1)
            self.prior = [float(probability) for probability in self.prior]

    def _validate_matrices(self) -> None:
        matrix_shape = [self.vocab_size, self.vocab_size]
        if self.process == "matrix":
            validate_matrix_vocab_size(self.vocab_size)
        if self.max_sigma is not None:
            validate_number("max_sigma", self.max_sigma, exclusive_minimum=True)
        if self.rate_matrix is not None:
            self.rate_matrix = _normalize_table("rate_matrix", self.rate_matrix, matrix_shape, row_sum=0)
        if self.transition_matrices is None:
            return
        if self.rate_matrix is not None or self.max_sigma is not None or self.noise_schedule != "linear":
            raise ValueError("transition_matrices define every step: pass no rate_matrix, max_sigma or noise_schedule.")
        num_steps = self.num_train_timesteps or len(self.transition_matrices)
        entry_count = num_steps * self.vocab_size**2
        validate_integer("The number of entries in transition_matrices", entry_count, maximum=MAX_TRANSITION_ENTRIES)
        self.num_train_timesteps = num_steps
        self.transition_matrices = _normalize_table(
            "transition_matrices", self.transition_matrices, [num_steps, *matrix_shape], row_sum=1
        )

    def _validate_schedule(self) -> None:
        NOISE_SCHEDULES.resolve(self.noise_schedule)
        validate_number("schedule_power", self.schedule_power, 0.1, 10)
        if self.num_train_timesteps is not None:
            validate_integer("num_train_timesteps", self.num_train_timesteps, maximum=MAX_STEPS)
        levels = self.schedule_levels
        if levels is None:
            return
        if self.noise_schedule != "mutual_information":
            raise ValueError("schedule_levels belongs to noise_schedule='mutual_information'.")
        if len(levels) < 2 or levels[0] != 0 or levels[-1] != 1 or not (np.diff(levels) > 0).all():
            raise ValueError("schedule_levels must increase strictly from 0 to 1.")

    def get_process(self, device: torch.device | str = CPU) -> Process:
        """Return the process, with its tables on the device that does float64 arithmetic for `device`."""
        processes = self.validate_process().processes
        device = get_float64_device(torch.device(device))
        if device not in processes:
            # Training may later use a process that was first built during inference.
            with torch.inference_mode(False):
                excluded_token_ids = torch.tensor(self.excluded_token_ids, dtype=torch.long, device=device)
                processes[device] = PROCESSES[self.process](self, excluded_token_ids)
        return processes[device]

    def get_noise_device(self, model_device: torch.device) -> torch.device:
        """Return the device that samples a model's noise: the CPU, unless that takes matmuls with a dense matrix."""
        return get_float64_device(model_device) if self.process == "matrix" else CPU

    def apply_schedule(self, timesteps: Tensor) -> Tensor:
        """Return the noise level `1 - alpha_t` for each of `timesteps`."""
        derived = self.validate_process()
        if derived.schedule is None:
            derived.schedule = NOISE_SCHEDULES[self.noise_schedule](self)
        return derived.schedule(timesteps)

    def compute_noise_levels(self, timesteps: Tensor | Sequence[float] | float, input_ids: Tensor) -> Tensor:
        """Validate `timesteps` on the CPU and convert them to noise levels.

        Args:
            timesteps (`Tensor` or `float`): One time, one per sequence, or one per token, each in `[0, 1]`.
            input_ids (`Tensor` of shape `[batch_size, length]`): The tokens that the times refer to.

        Returns:
            `Tensor` of shape `[batch_size, 1]` or `[batch_size, length]`: float64 noise levels on the CPU.
        """
        times = broadcast_timesteps(torch.as_tensor(to_cpu(timesteps), dtype=torch.float64, device=CPU), input_ids)
        if not ((times >= 0) & (times <= 1)).all():
            raise ValueError("timesteps must be between 0 (clean) and 1 (pure noise).")
        return self.apply_schedule(times)

    def compute_information_levels(
        self, frequencies: Tensor | np.ndarray | Sequence[float] | None = None, num_intervals: int = 128
    ) -> list[float]:
        """Compute the `schedule_levels` under which `I(x; z_t)` decreases linearly with `t` (D3PM).

        Args:
            frequencies (*optional*): The count of each token in the data. Uniform by default.
            num_intervals (`int`, defaults to 128): The number of intervals in the table.

        Returns:
            `list[float]`: `num_intervals + 1` noise levels, from 0 to 1.
        """
        process = self.get_process()
        counts = torch.ones(self.vocab_size, device=CPU) if frequencies is None else torch.as_tensor(frequencies)
        counts = counts.double().index_fill(0, process.excluded_token_ids, 0)
        probs = counts / counts.sum()
        # The grid is geometric near 0, where a stiff chain loses most of its information.
        grid = np.unique([*np.linspace(0, 1, 41), *np.geomspace(1e-3 / process.stiffness, 1, 56)])
        information = np.array([float(process.compute_mutual_information(probs, m)) for m in torch.from_numpy(grid)])
        lost_information = np.maximum.accumulate(information[0] - information) + 1e-9 * grid
        return np.interp(np.linspace(0, lost_information[-1], num_intervals + 1), lost_information, grid).tolist()


PROCESS_FIELDS = tuple(entry.name for entry in fields(ProcessConfig))


def broadcast_timesteps(timesteps: Tensor, input_ids: Tensor) -> Tensor:
    """Reshape one time, one per sequence, or one per token to `[batch_size, 1]` or `[batch_size, length]`."""
    batch_size, length = input_ids.shape[:2]
    times = timesteps.reshape(-1, 1) if timesteps.ndim < 2 else timesteps
    if times.ndim > 2 or times.shape[0] not in (1, batch_size) or times.shape[1] not in (1, length):
        raise ValueError(
            f"timesteps of shape {list(times.shape)} do not fit token ids of shape {[batch_size, length]}."
        )
    return times.expand(batch_size, -1)


def _normalize_table(name: str, values: object, shape: list[int], row_sum: int) -> Tensor:
    """Validate a prior or a matrix, and remove the rounding error from its row sums."""
    try:
        table = torch.as_tensor(values, dtype=torch.float64, device=CPU).detach().clone()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers with shape {shape}: {error}") from None
    if list(table.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, got {list(table.shape)}.")
    weights = table if row_sum else table - table.diagonal().diag()
    for description, is_invalid in (("a non-finite", ~table.isfinite()), ("a negative", weights < 0)):
        if is_invalid.any():
            raise ValueError(f"{name} has {description} entry at {is_invalid.nonzero()[0].tolist()}.")
    sums = table.sum(-1)
    has_wrong_sum = (sums - row_sum).abs() > 1e-5 * table.abs().sum(-1)
    if has_wrong_sum.any():
        subject = f"Row {has_wrong_sum.nonzero()[0].tolist()} of {name}" if table.ndim > 1 else name
        raise ValueError(f"{subject} must sum to {row_sum}, but sums to {float(sums[has_wrong_sum][0]):.6g}.")
    if not weights.any():
        raise ValueError(f"{name} has no jumps: every rate is 0.")
    return table / sums[..., None] if row_sum else build_rate_matrix(table)


def _get_prior(config: ProcessConfig, device: torch.device) -> Tensor | None:
    return None if config.prior is None else torch.tensor(config.prior, dtype=torch.float64, device=device)


def _build_absorbing_process(config: ProcessConfig, excluded_token_ids: Tensor) -> Process:
    assert config.mask_token_id is not None
    return AbsorbingProcess(config.mask_token_id, config.vocab_size, excluded_token_ids)


def _build_interpolating_process(config: ProcessConfig, excluded_token_ids: Tensor) -> Process:
    prior = _get_prior(config, excluded_token_ids.device)
    if prior is None:
        prior = torch.ones(config.vocab_size, dtype=torch.float64, device=excluded_token_ids.device)
        prior.index_fill_(0, excluded_token_ids, 0)
    return InterpolatingProcess(prior / prior.sum(), excluded_token_ids)


def _build_matrix_process(config: ProcessConfig, excluded_token_ids: Tensor) -> Process:
    device = excluded_token_ids.device
    prior = _get_prior(config, device)
    if config.rate_matrix is not None:
        return RateMatrixProcess(config.rate_matrix.to(device), excluded_token_ids, prior, config.max_sigma)
    if config.transition_matrices is not None:
        return StepMatrixProcess(config.transition_matrices.to(device), excluded_token_ids, prior)
    raise ValueError(
        "process='matrix' needs rate_matrix or transition_matrices. config.json does not contain them: load a saved "
        "process with the model, or with the scheduler's from_model or from_pretrained."
    )


ProcessFactory = Callable[[ProcessConfig, Tensor], Process]
PROCESSES: Registry[ProcessFactory] = Registry(
    "process",
    {
        "absorbing": _build_absorbing_process,
        "uniform": _build_interpolating_process,
        "marginal": _build_interpolating_process,
        "matrix": _build_matrix_process,
    },
)
NOISE_SCHEDULES: Registry[Callable[[ProcessConfig], Schedule]] = Registry(
    "noise_schedule",
    {
        "linear": lambda config: schedules.linear,
        "cosine": lambda config: schedules.cosine,
        "polynomial": lambda config: partial(schedules.polynomial, power=config.schedule_power),
        "mutual_information": lambda config: partial(
            schedules.tabulated, levels=config.schedule_levels or config.compute_information_levels()
        ),
    },
)


def register_process(name: str, factory: ProcessFactory | None = None) -> Any:
    """Register a noising process, for `DiffusionLMConfig(process=name)`.

    Args:
        name (`str`): The name that configs store.
        factory (`Callable[[ProcessConfig, Tensor], Process]`, *optional*): Builds the process from the config and the
            excluded token ids, with its tables on the device of those ids. Omit it to use this function as a decorator.

    Returns:
        `factory`, or a decorator if it was omitted.
    """
    return PROCESSES.register(name) if factory is None else PROCESSES.register(name, factory)


def register_noise_schedule(name: str, schedule: Schedule | None = None) -> Any:
    """Register a noise schedule, for `DiffusionLMConfig(noise_schedule=name)`.

    Args:
        name (`str`): The name that configs store.
        schedule (`Callable[[Tensor], Tensor]`, *optional*): Maps times to noise levels `1 - alpha_t`, increasing from
            0 at `t = 0` to 1 at `t = 1`. Omit it to use this function as a decorator.

    Returns:
        `schedule`, or a decorator if it was omitted.
    """
    if schedule is None:
        return partial(register_noise_schedule, name)
    schedules.validate_schedule(name, schedule)
    NOISE_SCHEDULES.register(name, lambda config: partial(schedules.with_exact_endpoints, schedule=schedule))
    return schedule
