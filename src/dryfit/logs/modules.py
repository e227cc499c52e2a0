"""Says where a missing module comes from, if `pip install` with its name would fetch nothing or something else."""

from __future__ import annotations

import re
from dataclasses import replace

from dryfit.core.report import Finding, Fix
from dryfit.core.text import Text
from dryfit.logs.case import Case

_TOP_LEVEL = re.compile(r"No module named (\w+)(?![\w.])")


def with_origin(finding: Finding, case: Case) -> Finding:
    missing = _TOP_LEVEL.search(case.root.event.flat)
    if missing is None:
        return finding
    from dryfit.catalog.history import package_of

    name = missing[1]
    package = package_of(name)
    if package is None and any(f"/{name}/" in f"/{frame.file}" for frame in case.frames if not frame.is_library):
        message = Text("{name} is the project's own package, and it is not on the import path", name=name)
        fix = Text(
            "run `pip install -e .` in the project, or add the folder that holds {name} to PYTHONPATH", name=name
        )
        return replace(finding, message=message, fixes=(Fix(fix), *finding.fixes))
    if package is None or package == name.lower().replace("_", "-"):
        return finding
    fix = Text("install it with the job's own interpreter: `python -m pip install {package}`", package=package)
    return replace(finding, fixes=(Fix(fix), *finding.fixes))
