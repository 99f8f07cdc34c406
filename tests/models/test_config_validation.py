import math

import pytest
import torch
from helpers.exact_reference import CYCLIC_RATES
from helpers.factories import build_model


def build_rate_matrix_fields(row, column, value):
    """Return the fields of a matrix process whose rate matrix is `CYCLIC_RATES` with one entry replaced."""
    rate_matrix = torch.tensor(CYCLIC_RATES)
    rate_matrix[row, column] = value
    return {"process": "matrix", "rate_matrix": rate_matrix}


@pytest.mark.parametrize(
    ("config_fields", "message"),
    [
        ({"process": "marginal"}, "requires prior"),
        ({"process": "marginal", "prior": [0.5, 0.5]}, r"prior must have shape \[4\]"),
        ({"process": "marginal", "prior": [0.5, 0.7, -0.2, 0]}, r"prior has a negative entry at .*\[2\]"),
        ({"process": "marginal", "prior": [0.5, math.nan, 0.5, 0]}, "prior has a non-finite"),
        ({"process": "marginal", "prior": [0.5, 0.2, 0.2, 0]}, r"prior must sum to 1.* 0\.9"),
        ({"process": "uniform", "prior": [0.25] * 4}, "prior .*'marginal'.*'uniform'"),
        ({"process": "matrix"}, "rate_matrix or transition_matrices"),
        ({"process": "matrix", "rate_matrix": [[0.0] * 3] * 4}, "rate_matrix must have shape"),
        (build_rate_matrix_fields(2, 0, -0.1), r"negative entry at .*\[2, 0\]"),
        (build_rate_matrix_fields(1, 1, math.inf), "rate_matrix has a non-finite"),
        (build_rate_matrix_fields(1, 0, 0.5), r"Row \[1\] of rate_matrix must sum to 0"),
        ({"process": "matrix", "transition_matrices": torch.ones(2, 4, 4)}, "transition_matrices must sum to 1"),
        ({"process": "matrix", "vocab_size": 5000}, "at most 4,096"),
        ({"process": "absorbng"}, "Did you mean 'absorbing'"),
        ({"noise_schedule": "geometric"}, "Unknown noise_schedule"),
        ({"num_train_timesteps": 0}, "num_train_timesteps must be"),
        ({"hiden_size": 8}, "Did you mean 'hidden_size'"),
        ({"mask_token_id": 4}, "mask_token_id must be"),
        ({"mask_token_id": 1, "pad_token_id": 1}, "must differ"),
        ({"block_size": 33}, "block_size must be an integer from 1 to 32, got 33"),
    ],
)
def test_invalid_config_raises_error_naming_the_field(config_fields, message):
    with pytest.raises(ValueError, match=message):
        build_model(**{"vocab_size": 4} | config_fields).generate()
