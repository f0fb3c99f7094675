"""The `clprompts` command. Each subcommand imports torch only when it needs it."""

import logging
import re
import warnings
from typing import Any

import click

from cl_prompts import __version__
from cl_prompts.cli.browse import list_recipes, show
from cl_prompts.cli.convert import import_checkpoint
from cl_prompts.cli.data import data
from cl_prompts.cli.edit import remove, rename, undo
from cl_prompts.cli.evaluate import calibrate, evaluate
from cl_prompts.cli.export import export
from cl_prompts.cli.ground import colours, ground
from cl_prompts.cli.learn import learn
from cl_prompts.cli.predict import predict
from cl_prompts.cli.report import report
from cl_prompts.cli.run import run
from cl_prompts.cli.sweep import sweep
from cl_prompts.utils.console import escape_unprintable, is_silent
from cl_prompts.utils.errors import UserError

_OUT_OF_MEMORY = (
    "Out of memory. `--set micro_batch=8`, or lower, uses less with the same result; for "
    "`predict`, lower --batch-size. If that is not enough, lower image_size, batch_size, views, "
    "ridge_features, pool_size, components_per_task or prompt_length, or use a smaller backbone."
)


class _WarningFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_unprintable(f"Warning: {record.getMessage()}")


class _CommandGroup(click.Group):
    """Reports user errors as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        handler = logging.StreamHandler()
        handler.setFormatter(_WarningFormatter())
        handler.addFilter(lambda _: not is_silent())
        warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # warns at half the limit
        log = logging.getLogger("cl_prompts")
        log.addHandler(handler)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently on a closed pipe
        except (UserError, OSError) as error:
            raise click.ClickException(escape_unprintable(str(error))) from error
        except (MemoryError, RuntimeError) as error:
            # Only CUDA has a dedicated exception class for this.
            match = re.search("out of memory|can't allocate memory", str(error))
            if not (match or isinstance(error, MemoryError)):
                raise
            raise click.ClickException(_OUT_OF_MEMORY) from error
        finally:
            log.removeHandler(handler)


@click.group(
    cls=_CommandGroup,
    commands=[
        *(run, sweep, report, learn, predict, ground, colours, import_checkpoint),
        *(evaluate, calibrate, rename, remove, undo, export),
        *(list_recipes, show, data),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="clprompts")
def main() -> None:
    """Prompt-based continual learning. Try: clprompts run coda"""
