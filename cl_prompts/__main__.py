"""The `clprompts` process. `cli.main` is the same command without process-wide changes."""

from cl_prompts.cli import main
from cl_prompts.utils.deferred_imports import install_import_hook


def run_process() -> None:
    """Run the command in `sys.argv` and exit."""
    install_import_hook()
    main(prog_name="clprompts")


if __name__ == "__main__":
    run_process()
