"""The main table as LaTeX, Markdown and CSV. Every format escapes user-supplied names."""

from cl_prompts.reporting.comparison import tables
from cl_prompts.reporting.comparison.main_table import Entry, MainTable
from cl_prompts.utils.console import escape_unprintable

# Format strings by rank. Unlike \textbf, \boldmath also applies to the ± sign.
_LATEX_EMPHASIS = {1: r"\textbf{{\boldmath {}}}", 2: r"\underline{{{}}}"}
_MARKDOWN_EMPHASIS = {1: "**{}**", 2: "<ins>{}</ins>"}


def format_latex(table: MainTable) -> str:
    """Format `table` as a tabular that requires booktabs, with its caption in a comment."""

    def escape(text: str) -> str:
        return tables.escape_latex(escape_unprintable(text))

    def format_entry(entry: Entry) -> str:
        template = _LATEX_EMPHASIS.get(entry.rank or 0, "{}")
        return template.format(escape(entry.text)) + escape(entry.mark)

    group_cells, rules, column_count = [""], [], 1
    for label, columns in table.groups:
        group_cells.append(rf"\multicolumn{{{len(columns)}}}{{c}}{{{escape(label)}}}")
        rules.append(rf"\cmidrule(lr){{{column_count + 1}-{column_count + len(columns)}}}")
        column_count += len(columns)
    headings = ["Method", *(escape(column.heading) for column in table.columns)]
    body = [
        tables.join_latex_cells(group_cells),
        " ".join(rules),
        tables.join_latex_cells(headings),
    ]
    for rows in table.row_blocks:
        body.append(r"\midrule")
        for row in rows:
            cells = [escape(row.heading), *map(format_entry, table.list_entries(row))]
            body.append(tables.join_latex_cells(cells))
    footer = [
        rf"\multicolumn{{{column_count}}}{{l}}{{\footnotesize {escape(note)}}} \\"
        for note in table.notes
    ]
    tabular = tables.join_latex_lines("c" * (column_count - 1), body, footer)
    return f"% {escape(table.caption)}\n{tabular}"


def format_markdown(table: MainTable) -> str:
    """Format `table` as Markdown. A header cannot span columns, so each names its data set."""

    def escape(text: str) -> str:
        return tables.escape_markdown(escape_unprintable(text))

    def format_entry(entry: Entry) -> str:
        return _MARKDOWN_EMPHASIS.get(entry.rank or 0, "{}").format(entry.text) + escape(entry.mark)

    headings = [
        f"{escape(label)}: {escape(column.heading)}"
        for label, columns in table.groups
        for column in columns
    ]
    lines = [["Method", *headings]] + [
        [escape(row.heading), *map(format_entry, table.list_entries(row))]
        for rows in table.row_blocks
        for row in rows
    ]
    paragraphs = "".join(f"\n{escape(text)}\n" for text in (table.caption, *table.notes))
    return tables.join_markdown_rows(lines) + paragraphs


def format_csv(table: MainTable) -> str:
    """Format `table` as CSV, with columns for the source, seed counts, each std and each rank."""
    rows = [row for block in table.row_blocks for row in block]
    output: tables.Table = [
        ["Method", *(row.label for row in rows)],
        ["Published in", *(row.source for row in rows)],
    ]
    for label, columns in table.groups:
        seed_counts = {row: e.seed_count for c in columns for row, e in c.entries.items()}
        output.append([f"{label}: Seeds", *map(seed_counts.get, rows)])
        for column in columns:
            entries = [column.entries.get(row, Entry()) for row in rows]
            output.append([f"{label}: {column.title}", *(entry.value for entry in entries)])
            output.append([f"{label}: {column.title}, rank", *(entry.rank for entry in entries)])
    return tables.format_csv([list(line) for line in zip(*output, strict=True)])


FORMATS = {"tex": format_latex, "md": format_markdown, "csv": format_csv}
