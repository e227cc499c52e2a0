"""Finds the lines that were meant to continue a command, and joins them to it."""

from __future__ import annotations

import re
from dataclasses import replace

from dryfit.launch.tokens import Lexer, Slip, Token, inline_comment

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]]*)\])?(\+?)=", re.A)
# Variables that only the job reads, so that setting one without exporting it does nothing.
JOB_VARIABLE = re.compile(
    r"\w+_VISIBLE_DEVICES|NPROC_PER_NODE|NNODES|NODE_RANK|MASTER_(ADDR|PORT)|FORCE_TORCHRUN|USE_HF|"
    r"(VIDEO_)?MAX_PIXELS|PYTORCH_\w+|NCCL_\w+|OMP_NUM_THREADS|USE_MODELSCOPE_HUB"
)
_FLAG = re.compile(r"--?[A-Za-z]")
_DATA = re.compile(r"""[^=]*(\.(jsonl?|ya?ml|csv|parquet)|#\d+)["']?""")
_SCRIPT = re.compile(r"\w[\w/.-]*\.py")
_LAUNCHERS = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate")
_TAKE_NO_FLAGS = ("export", "cd", "echo", "source", ".", "set", "unset", "exit", "sleep", "wait", "conda", "module")


def join_lines(lexer: Lexer) -> tuple[list[Token], list[Slip]]:
    """The tokens without the line ends that cut a command short, and every slip."""
    text = lexer.text
    kept: list[Token] = []
    slips = list(lexer.slips)
    words: list[str] = []  # of the command so far
    ends: list[Token] = []  # line ends since its last word
    for token in lexer.tokens:
        typed = text[token.start : token.end]
        if typed == "\n":
            ends.append(token)
            continue
        if ends and token.kind == "word" and _continues(words, typed):
            gap = _gap(text, kept[-1], token)
            slips = (
                [s for s in slips if not gap.start <= s.start < gap.end] if "\\" in text[gap.start : gap.end] else slips
            )
            slips.append(gap)
        elif ends:
            kept += ends
            words = []
        ends = []
        kept.append(token)
        if token.kind != "word":
            words = [] if typed not in ("for", "case", "in", "select") else ["echo"]
        elif words or not ASSIGNMENT.match(typed):
            words.append(typed)
    return _join_variables(text, kept + ends, slips)


def _continues(words: list[str], first: str) -> bool:
    if not words or words[0] in _TAKE_NO_FLAGS or words[0].startswith(("-", "[", "(")):
        return False
    if _FLAG.match(first) or (_DATA.fullmatch(first) and len(words) > 1):
        return True
    launches = _SCRIPT.fullmatch(first) and any(map(_LAUNCHERS.fullmatch, words[:3]))
    return bool(launches) and not any(word.endswith(".py") for word in words)


def _gap(text: str, before: Token, after: Token) -> Slip:
    """Comments between the two lines stay, in the form that doesn't end a command."""
    start = max([before.end, *((r.body or r.target)[1] for r in before.redirects)])
    first, *middle, indent = text[start : after.start].split("\n") if "\n" in text[start : after.start] else ("", "")
    lines = [line for line in middle if "#" in line]
    mended = "".join(
        (
            f"{line[: line.index('#')].replace(chr(92), '')}{inline_comment(line[line.index('#') :])}"
            if "#" in line
            else ""
        )
        + " \\\n"
        for line in (first, *lines)
    )
    return Slip("interrupted" if middle or "#" in first else "lost", start, after.start, mended + indent)


def _join_variables(text: str, tokens: list[Token], slips: list[Slip]) -> tuple[list[Token], list[Slip]]:
    """Where a paste has lost every backslash, the `NPROC_PER_NODE=2` on the line above belongs to the command too."""
    lost = {slip.start for slip in slips if slip.kind == "lost"}
    kept: list[Token] = []
    joining = False
    for index in reversed(range(len(tokens))):
        token = tokens[index]
        if token.kind == "word":
            joining = joining or token.end in lost
            joining = joining and not (kept and "\\\n" in text[token.end : kept[-1].start] and token.end not in lost)
        elif joining and text[token.start] == "\n" and _sets_job_variable(text, tokens[max(index - 2, 0) : index]):
            slips.append(replace(_gap(text, tokens[index - 1], kept[-1]), kind="lost"))
            continue
        else:
            joining = False
        kept.append(token)
    return kept[::-1], sorted(slips, key=lambda slip: slip.start)


def _sets_job_variable(text: str, tokens: list[Token]) -> bool:
    """Whether the last of `tokens` is such an assignment, alone on its line, and the script itself never reads it."""
    name = ASSIGNMENT.match(text, tokens[-1].start) if tokens and tokens[-1].kind == "word" else None
    if name is None or not JOB_VARIABLE.fullmatch(name[1]) or (len(tokens) > 1 and tokens[0].kind == "word"):
        return False
    return not reads(text, name[1])


def reads(text: str, name: str) -> bool:
    return bool(re.search(rf"\$\{{?[#!]?{name}\b|\(\([^\n]{{0,200}}\b{name}\b", text))
