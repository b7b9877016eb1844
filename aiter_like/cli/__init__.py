"""The `aiter-like` command."""

import sys

import typer

from aiter_like import _env
from aiter_like.bench import engine
from aiter_like.cli import bench, config, demo, modules, prebuild, selftest

app = typer.Typer(
    help="GPU ops for serving LLMs, with one API on NVIDIA and AMD.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    selftest.selftest,
    bench.bench,
    prebuild.prebuild,
    config.show_config,
    modules.list_modules,
    modules.module_status,
    modules.clear_cache,
    modules.export_compile_commands,
):
    app.command()(command)
app.command("bench-vllm")(engine.command)


@app.callback()
def _check_switches(context: typer.Context) -> None:
    if context.invoked_subcommand != "show-config":  # which is how a bad one is found
        for name in ("BUILD_ON_IMPORT", "DISABLE_JIT", "PORTABLE", "SIM_SANITIZE"):
            _env.flag(f"AITER_LIKE_{name}")


def main() -> None:
    try:
        app(prog_name="aiter-like")
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        sys.exit(f"aiter-like: {error}")
