"""Restore the quotes of an error that was retyped or cut, so that the patterns for Python's own spelling match."""

from __future__ import annotations

import re

_CURLY = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
# The key ends the line, or Chinese prose follows it. A number is a key without quotes.
_KEY = re.compile(
    r"""(?am)\AKeyError: ['"`]{0,2}((?!None$)[A-Za-z_][\w.-]{0,200})['"`]{0,3} ?(?:[\u3000-\u9fff\uff00-\uffef].*)?$"""
)
_NAME = r"""['"`]?([\w.]{0,200}\w)['"`]?"""
_IMPORT = re.compile(rf"(?a)\AImportError: cannot import name {_NAME} from (?!partially ){_NAME}")
_ATTRIBUTE = re.compile(rf"(?a)\AAttributeError: {_NAME} object has no attribute {_NAME}")


def requoted(message: str) -> str:
    message = _KEY.sub(r"KeyError: '\1'", message.translate(_CURLY))
    message = _IMPORT.sub(r"ImportError: cannot import name '\1' from '\2'", message)
    return _ATTRIBUTE.sub(r"AttributeError: '\1' object has no attribute '\2'", message)
