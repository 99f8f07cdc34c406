"""Noising processes, schedules and random numbers. This package depends on torch alone.

Clean tokens are `x`, noisy tokens are `z`, and times are `0 <= s < t <= 1`. Only a schedule reads time. Everything else
reads the noise level `m = 1 - alpha_t`, in float64, which is 0 for clean tokens and 1 for pure noise.
"""
