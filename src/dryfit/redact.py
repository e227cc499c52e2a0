"""Masks what must not leave the user's machine in a report."""

from __future__ import annotations

import re
from pathlib import Path

MASK = "***"

# "token" also names vocabulary entries (--eos_token, max_new_tokens), so it counts only alone or after these.
_OWNERS = "hf|hub|auth|access|api|ms|sdk|bot|github|gh|gitlab|slack|secret|session|bearer|refresh|tracking|face|scope"
_NAME = rf"""(?:
    [\w.-]{{0,60}}?(?:passw(?:or)?d|passphrase|secret|credentials?|(?:api|access|private|secret|wandb|license)[_-]?key(?:_id)?
        |(?:{_OWNERS})[_-]?tok(?:en|ne?)|_pwd)
    | (?-i:(?!(?:\w*_)?(?:EOS|BOS|PAD|UNK|SEP|CLS|MASK|IMAGE|VIDEO|AUDIO|START|END|STOP)_TOKEN)
        [A-Z][A-Z0-9_]{{0,60}}_(?:TOKEN|KEY|PASS))
)"""
_VALUE = r"""(?!\$|(?:true|false|none|null)\b)(?:"[^"\n]*"|'[^'\n]*'|[^\s,;)}"']+)"""
_PATTERNS = (
    rf"""(?P<keep>(?<![\w.-])--(?:{_NAME}|token)(?:=|[ \t]+(?!--))){_VALUE}""",
    rf"""(?P<keep>(?<![\w.-]){_NAME}["']?[ \t]*[=:][ \t]*){_VALUE}""",
    r"""(?P<keep>(?<![\w.-])token["']?[ \t]*[=:][ \t]*["']?)[\w.-]{16,}""",
    r"""(?P<keep>://[^/\s:@]{0,200}:)[^/\s]{1,500}(?=@)""",
    r"""(?P<keep>[?&](?:token|sig|signature|x-amz-signature|x-amz-credential|key)=)[^\s&"']+""",
    r"""(?P<keep>\b(?:Bearer|Authorization:[ ]Basic|wandb[ ]login(?:[ ]--\w+)*
        |swanlab[ ]login[ ]-k|sshpass[ ]-p)[ ]+)[\w.~+/=-]{8,}""",
    r"""(?P<keep>)\b(?-i:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}
        |wandb_v1_\w{20,}|xox[abp]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}
        |ms-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})""",
)
_HOME = (
    r"""(?<![\w.~-])(?:(?:/[\w.-]+){0,3}?/(?:home\d*|Users)/[^/\s:"']+|/root(?![\w.-])"""
    r"""|[A-Za-z]:\\+Users\\+[^\\\s:"']+)"""
)


def secrets(text: str) -> str:
    """Mask tokens, keys and passwords, whether they are known by their name or by their shape."""
    for pattern in _PATTERNS:
        text = re.sub(pattern, rf"\g<keep>{MASK}", text, flags=re.IGNORECASE | re.VERBOSE)
    return text


def homes(text: str) -> str:
    """Write this user's home folder, and any that a log shows, as `~`."""
    home = str(Path.home())
    own = rf"(?<![\w.~-]){re.escape(home)}(?![\w.-])|" if len(home) > 1 else ""
    return re.sub(own + _HOME, "~", text)
