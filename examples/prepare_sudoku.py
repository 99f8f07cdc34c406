"""Write the last 500 puzzles to sudoku_test.csv, and the rest, augmented by symmetries, to sudoku_train.csv."""

import argparse
import csv

import numpy as np

NUM_TEST_PUZZLES = 500
NUM_AUGMENTED_COPIES = 40
COLUMN_NAMES = ("puzzle", "solution")


def sample_permutations(rng, *shape):
    """Return independent random permutations along the last dimension of `shape`."""
    return rng.random(shape).argsort(-1)


def sample_line_orders(rng, count):
    """Return permutations of the nine rows or columns that keep each band of three together."""
    band_orders = sample_permutations(rng, count, 3)
    return (3 * band_orders[..., None] + sample_permutations(rng, count, 3, 3)).reshape(count, 9)


def augment_grids(rng, grids):
    """Permute the rows, columns and digits of `grids` [count, 2, 81], equally for a puzzle and its solution."""
    count = len(grids)
    row_orders = sample_line_orders(rng, count)
    column_orders = sample_line_orders(rng, count)
    cell_orders = (9 * row_orders[:, :, None] + column_orders[:, None, :]).reshape(count, 1, 81)
    digit_maps = np.pad(sample_permutations(rng, count, 9) + 1, ((0, 0), (1, 0)))[:, None]  # A blank stays 0.
    return np.take_along_axis(digit_maps, np.take_along_axis(grids, cell_orders, 2), 2).astype(np.uint8)


def write_grids(path, grids):
    texts = (grids + ord("0")).astype(np.uint8).view("S81")[..., 0].astype(str)
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([COLUMN_NAMES, *texts.tolist()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sudoku_csv", help="A CSV file with the columns puzzle and solution, of 81 digits each.")
    with open(parser.parse_args().sudoku_csv, newline="") as file:
        grids = np.array([[list(map(int, row[name])) for name in COLUMN_NAMES] for row in csv.DictReader(file)])
    if len(grids) <= NUM_TEST_PUZZLES:
        parser.error(f"sudoku_csv must have more than {NUM_TEST_PUZZLES} puzzles, got {len(grids)}.")
    rng = np.random.default_rng(0)
    copies = [augment_grids(rng, grids[:-NUM_TEST_PUZZLES]) for _ in range(NUM_AUGMENTED_COPIES)]
    write_grids("sudoku_test.csv", grids[-NUM_TEST_PUZZLES:])
    write_grids("sudoku_train.csv", np.concatenate(copies))


if __name__ == "__main__":
    main()
