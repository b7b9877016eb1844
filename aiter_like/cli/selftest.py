"""`aiter-like selftest`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from aiter_like.cli.config import configuration
from aiter_like.cli.options import AsJson, Families, print_json
from aiter_like.device import best_device
from aiter_like.jit.target import target_for
from aiter_like.testing.selftest import families_in_order, run_family


def selftest(
    families: Families = None,
    path: Annotated[Path, typer.Option("--report", help="Where the report is written.")] = Path(
        "aiter-like-selftest.json"
    ),
    as_json: AsJson = False,
) -> None:
    """Check the GPU's instructions, then every family against the reference."""
    device, chosen = best_device(), families_in_order(families)
    log = sys.stderr if as_json else sys.stdout
    print(f"testing {target_for(device)}", file=log, flush=True)
    checks: list[dict[str, Any]] = []
    report = {"configuration": configuration(), "finished": False, "checks": checks}

    def save() -> None:  # after every check, so that a crash or a hang leaves the earlier ones
        path.write_text(json.dumps(report, indent=2))

    save()
    for outcome in (outcome for family in chosen for outcome in run_family(family, device)):
        checks.append(asdict(outcome))
        save()
        line = f"{'FAILED' if outcome.error else 'ok':6}  {outcome.family}: {outcome.check}"
        reason = f"\n        {outcome.error.splitlines()[0]}" if outcome.error else ""
        print(line + reason, file=log, flush=True)
    report["finished"] = True
    save()
    if as_json:
        print_json(report)
    if failed := sum(check["error"] is not None for check in checks):
        raise RuntimeError(
            f"{failed} of {len(checks)} checks failed; attach {path} to a bug report"
        )
    print(f"all {len(checks)} checks passed; the report is {path}", file=log)
