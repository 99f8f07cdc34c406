"""Markdown tables."""


def print_table(column_names, rows):
    """Print a table, each row as soon as `rows` yields it, and return its Markdown."""
    lines = [f"| {' | '.join(column_names)} |", "|---" * len(column_names) + "|"]
    print(*lines, sep="\n")
    for row in rows:
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    return "\n".join(lines) + "\n"


def parse_table(markdown):
    """Return the column names and the rows of a table from `print_table`."""
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines()]
    return cells[0], cells[2:]
