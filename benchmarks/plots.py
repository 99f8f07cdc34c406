"""Bar charts drawn from the Markdown tables, so that a chart always agrees with its table."""

from matplotlib.figure import Figure
from tables import parse_table


def save_bar_chart(table, docs_directory, *, name, title, num_label_columns, value_columns):
    """Save images/NAME.png with one group of bars for each row of `table`, and return its Markdown link."""
    column_names, rows = parse_table(table)
    columns = [column for column in range(len(column_names))[value_columns] if any(row[column] for row in rows)]
    group_height = len(columns) + 1
    figure = Figure(figsize=(9, 1.2 + len(rows) * group_height * 0.13), layout="constrained")
    axes = figure.subplots()
    for offset, column in enumerate(columns):
        positions = [index * group_height + offset for index in range(len(rows))]
        bars = axes.barh(positions, [float(row[column] or 0) for row in rows], 1, label=column_names[column])
        axes.bar_label(bars, [row[column] for row in rows], padding=2, fontsize=8)
    group_centers = [index * group_height + (len(columns) - 1) / 2 for index in range(len(rows))]
    axes.set_yticks(group_centers, [", ".join(row[:num_label_columns]) for row in rows])
    axes.set_xlabel(title)
    axes.invert_yaxis()
    axes.margins(0.08, 0.02)
    figure.legend(loc="outside upper center", ncols=len(columns), fontsize=8, frameon=False)
    figure.savefig(docs_directory / f"images/{name}.png", dpi=100)
    return f"\n![{title}](images/{name}.png)\n"
