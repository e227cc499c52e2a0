"""Trainers print samples of their data, and a sample about programming may quote an error."""

from __future__ import annotations

import re

_OPENS = (
    r"<\|im_start\|>[a-z]|<\|start_header_id\|>[a-z]|<start_of_turn>[a-z]|\[INST\] |<\|user\|>|<｜User｜>"
    r"|\#\#\#\ Instruction:|\[INPUT\]\ |\[LABELS\]\ |\n(?:inputs|labels):\r?\n"
)
_CLOSES = (
    r"(?:<\|(?:im_end|eot_id|endoftext|end_of_text|assistant)\|>|<end_of_turn>|</s>|<｜end▁of▁sentence｜>)"
    r"(?=\r?\n|<|\Z)|\[/INST\]|<｜Assistant｜>|\#\#\#\ Response:|\nlabel_ids:"
)
# A turn counts only if it closes: a prompt is printed without its end, and the job's own crash may follow.
_TURN = re.compile(rf"(?P<lead>{_OPENS})(?P<text>(?:(?!{_OPENS}).){{0,20000}}?)(?={_CLOSES})", re.DOTALL)
_RECORD = re.compile(
    r"""(?P<lead>['"](?:text|content|prompt|completion|instruction|input|question|answer|response|chosen|rejected)"""
    r"""['"]: (?P<quote>['"]))(?P<text>(?:\\.|(?!(?P=quote))[^\\\n]){0,20000})"""
)
_TABLE_ROW = re.compile(r"(?P<lead>\n│ │ )(?P<text>[^\n]{0,400})(?=│ │\r?\n)")  # TRL's table of completions
_ERROR = re.compile(r'Traceback \(most|Error\b|Exception\b|File \\?"')


def without_quoted_errors(text: str) -> str:
    """Empty the samples that hold an error. Every line keeps its number."""
    for sample in (_TURN, _RECORD, _TABLE_ROW) if _ERROR.search(text) else ():
        text = sample.sub(_emptied, text)
    return text


def _emptied(sample: re.Match[str]) -> str:
    return sample["lead"] + "\n" * sample["text"].count("\n") if _ERROR.search(sample["text"]) else sample[0]
