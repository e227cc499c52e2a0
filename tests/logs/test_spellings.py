from pathlib import Path

import pytest

from dryfit.logs import diagnose
from tests.logs.samples import traceback

_, *BLOCKS = Path(__file__).with_name("spellings.txt").read_text("utf-8").split("\n= ")
GROUPS = {cause: rows for cause, *rows in (block.strip().split("\n") for block in BLOCKS)}


def first_cause(row):
    text = row.replace("\\n", "\n")
    errors = diagnose(text[2:] + "\n" if text.startswith("$ ") else traceback(*text.split(" @ "))).errors
    return errors[0].cause if errors else "none"


@pytest.mark.parametrize("cause", GROUPS)
def test_every_spelling_gives_its_cause(cause):
    assert {row: got for row in GROUPS[cause] if (got := first_cause(row)) != cause} == {}
