"""Progress output on stderr: bars in a terminal, periodic lines in a log."""

import io
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_LOG_INTERVAL_S = 30


class _LineWriter(io.StringIO):
    def write(self, text: str) -> int:
        if (line := text.strip()) and not is_silent():
            print(line, file=sys.stderr, flush=True)
        return len(text)


def is_silent() -> bool:
    """Return whether output is suppressed, as it is on every torchrun rank except 0."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"


def escape_unprintable(name: str) -> str:
    """Escape the unprintable characters in `name`, such as newlines and terminal control codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def escape_formula(text: str) -> str:
    """Escape `text` for a CSV cell, with a quote first if a spreadsheet would evaluate it."""
    return re.sub(r"^(?=\s*[=+\-@])", "'", escape_unprintable(text))


def print_status(message: str) -> None:
    """Print `message` to stderr without corrupting an active progress bar."""
    if not is_silent():
        tqdm.write("\n".join(map(escape_unprintable, message.split("\n"))), file=sys.stderr)


def create_progress_bar(items: Iterable[Any] | None = None, **options: Any) -> "tqdm[Any]":
    """Return a tqdm bar over `items` that is cleared when it closes. `options` go to tqdm."""
    if sys.stderr.isatty() and not is_silent():
        options |= {"dynamic_ncols": True, "mininterval": 0.2}
    else:
        intervals = {"delay": _LOG_INTERVAL_S, "mininterval": _LOG_INTERVAL_S}
        options |= {"file": _LineWriter(), "position": 0, **intervals}
    return tqdm(items, leave=False, miniters=1, **options)
