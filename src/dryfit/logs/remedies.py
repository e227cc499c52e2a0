"""Passes on the remedy that an error's own text gives, with the job's values of the options that it names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from dryfit.catalog.causes import CATALOGUE
from dryfit.core import masking
from dryfit.core.report import Evidence, Finding, Fix
from dryfit.core.setting import Origin, Setting
from dryfit.core.text import Text, join
from dryfit.logs.case import Case, shorten
from dryfit.logs.lines import EXCEPTION

_RAISED = re.compile(rf"(?:{EXCEPTION})(?:\(\w+\))?: *")
_SENTENCE_END = re.compile(
    r"(?<!e\.g\.)(?<!i\.e\.)(?<=[.!?])\s+(?=[A-Z`'\"])|(?<=[a-z`]{2}\.)(?=[A-Z][a-z]+ )|(?<=\u3002)"
)
_VERBS = (
    "set|use|pass|add|remove|disable|enable|turn|try|specify|provide|install|upgrade|downgrade|update|run|rerun"
    "|launch|call|switch|choose|increase|decrease|reduce|lower|raise|change|export|unset|make[ ]sure|ensure|consider"
    "|avoid|load|omit|drop|leave|define|wrap|keep|pick|configure|delete|supply|convert|merge|restart|do[ ]not|don't"
)
_NO_OBJECT = r"(?:of|to|is|was|has|error|\S+[ ]failed|failed)\b"  # then the verb was a noun
# Where an instruction starts. The escapes are Chinese for "please" and "we suggest".
_INSTRUCTION = re.compile(
    rf"""(?:^|(?<=[,;:(>-]\ ))(?:(?:either|instead,?|alternatively,?|otherwise,?|so|then)\ )?
        (?:(?:try|switch|upgrade|downgrade|make\ sure)\ to\ |(?:{_VERBS})\ (?!{_NO_OBJECT}))
    |\bplease\b|\byou(?:'ll|\ will)?\ (?:can(?!'t|\ not)|could|should|must|may|might|(?:need|have)\ to)\b
    |\b(?:we|it\ is)\ (?:recommend|suggest)|^(?:to|in\ order\ to)\ \w|\bdid\ you\ mean\b
    |^(?!.*\b(?:got|found|expected|received)\b).*\binstead\.?$|\u8bf7(?!\u6c42)|\u5efa\u8bae""",
    re.IGNORECASE | re.VERBOSE,
)
# Advice on how to learn more, or that only hides the error.
_NO_REMEDY = re.compile(
    r"(?i)(?:open|file|submit|create|raise) an? (?:\w+ )?(?:issue|bug|request|PR)|report (?:this|it|an? )|contact|debug"
    r"|stack ?trace|traceback|LAUNCH_BLOCKING|TORCH_USE_CUDA_DSA|TORCH_LOGS|_VERBOSE|_FULL_ERROR|suppress_errors"
    r"|ignore_mismatched_sizes|weights_only|(?:see|refer to|read|visit|look at|check(?: out)?) (?:the |our |this )?"
    r"(?:\S+ )?(?:https?:|doc|log|above|link|guide|readme)|please note|you can ignore|look up dimensions"
    # A reporter's plea. The escapes are Chinese for asking a question, an expert or for help.
    r"|please (?:help|advise)|\u8bf7(?:\u95ee|\u6559|\u5927[\u4f6c\u795e\u5bb6]|\u5e2e|\u5404\u4f4d)"
)
_OPTION = re.compile(
    r"(?<![\w-])--(?P<flag>[a-z][\w-]+)|`(?:\w+\.)?(?P<quoted>[a-z]\w+)(?=[`=:])"
    r"|(?<![\w/.-])(?:\w*(?:args|config|cfg|self)\.)*(?P<bare>(?:[a-z]+\.)*[a-z][a-z0-9]*(?:_[a-z0-9]+)+|[bf][fp]16)"
    r"(?![\w/(]|\.\w)"
)
_ASSERTED = re.compile(r"assert (.+?)(?:, *\(?(?:f?[\"'].*)?)?$")
_REQUIRED = re.compile(r"(?i)\b(?:must|should|requires?|required|needs?|has to)\b(?<!not require)")
_ONE_VALUE = re.compile(r"(?i)\b(?:is not an?|must|should|invalid|unknown|only accepts?|exists?)\b|^$")
_COMBINED = re.compile(r"(?i)\b(?:with|without|when|while|if|unless|both|together|except|and|for|in)\b")
_VALUE = r"""['"]?(?P<value>[\w./+-]{1,80})"""
_PYDANTIC = re.compile(r"^1 validation error for \w+ Value error, | \[type=\w+, input_value=.*")
_PYTHONS_GUESS = re.compile(r"(?<=['.]) Did you mean: '\w+'\?")
_MOST_OPTIONS = 4


def with_own_remedy(finding: Finding, case: Case) -> Finding:
    """Put the error's own advice first, unless dryfit knows a better fix for this error."""
    event, page = case.root.event, CATALOGUE[finding.cause]
    signature = case.root.match.signature if case.root.match else None
    if event.kind != "exception" or (signature and (signature.quotes or signature.role == "echo")):
        return finding
    said = " ".join(_RAISED.sub("", event.message, count=1).split())
    said = _PYDANTIC.sub("", said)
    if not case.frames or case.frames[-1].is_framework:  # Python's guess helps only with a name that the user typed
        said = _PYTHONS_GUESS.sub("", said)
    asserted = _ASSERTED.match(case.frames[-1].source) if case.frames else None
    condition = asserted[1].replace("self.", "") if asserted and event.message.startswith("AssertionError") else ""
    is_general = finding.fixes == page.fixes and (page.message_has_remedy or finding.confidence == "possible")
    if finding.cause == "incompatible-options" and finding.message == page.title:
        finding = _as_refusal(finding, case, said)
    options = options_in(f"{said} {condition}")
    if not (is_general and (fixes := tuple(map(Fix, _fixes(finding, event.message, said, condition))))):
        return finding
    usual = () if finding.cause == "incompatible-options" else finding.fixes  # that page only says "change one"
    facts = {**finding.facts, "options": options} if options else finding.facts
    return with_values(replace(finding, fixes=(*fixes, *usual), facts=facts), dict(_logged_values(options, case)))


def _fixes(finding: Finding, message: str, said: str, condition: str) -> Iterator[Text]:
    # Shared reports mask the quoted text that follows an error's name.
    raised = re.match(r"[\w.]*?(\w*(?:Error|Exception)):", message)
    kind, first = raised[1] if raised else "Error", _first_sentence(said)
    opening = first if _REQUIRED.search(first) else shorten(" ".join(_SENTENCE_END.split(said)[:2]).rstrip("."), 300)
    is_setting = finding.cause in ("incompatible-options", "unknown-flag")
    if advice := remedy_in(said):
        yield Text("follow the advice in the {kind}: {advice}", kind=kind, advice=advice)
    elif is_setting and options_in(condition):
        yield Text("change the settings so that this holds: {condition}", condition=shorten(condition, 200))
    elif _REQUIRED.search(opening) and options_in(opening) and (is_setting or kind == "ValueError"):
        yield Text("meet the requirement in the {kind}: {requirement}", kind=kind, requirement=opening)
    elif finding.cause == "incompatible-options" and (options := options_in(first)):
        yield Text("change or remove {options}", options=join(options, Text(" or ")))


def with_values(finding: Finding, settings: Mapping[str, Setting[object]]) -> Finding:
    """Add the job's values of the options that the error names, as evidence and to its first fix."""
    names = finding.facts.get("options")
    found = [settings[n] for n in (names if isinstance(names, list) else ()) if n in settings and settings[n].known]
    found = [setting for setting in found if _is_plain(setting) and "values" not in finding.facts]
    if not found or not finding.fixes:
        return finding
    places = tuple(Evidence.of(setting) for setting in found)
    values = join((place.detail for place in places), ", ")
    summary = Text("{fix} (this job has {values})", fix=finding.fixes[0].summary, values=values)
    return replace(
        finding,
        evidence=(*finding.evidence, *(replace(place, doubt="") for place in places)),
        fixes=(replace(finding.fixes[0], summary=summary), *finding.fixes[1:]),
        facts={**finding.facts, "values": {setting.name: setting.value for setting in found}},
    )


def remedy_in(message: str) -> str:
    """The sentences of a message that say what to do. Empty if it has none."""
    sentences = (sentence.strip() for sentence in _SENTENCE_END.split(message))
    kept = [sentence for sentence in sentences if _INSTRUCTION.search(sentence) and not _NO_REMEDY.search(sentence)]
    return shorten(" ".join(kept[:3]).rstrip("."))


def options_in(text: str) -> list[str]:
    """The words of a message that may be the names of options."""
    names = (match[match.lastgroup or 0].replace("-", "_") for match in _OPTION.finditer(text))
    return list(dict.fromkeys(names))[:_MOST_OPTIONS]


def _first_sentence(said: str) -> str:
    return shorten(_SENTENCE_END.split(said)[0].rstrip("."), 200)


def _as_refusal(finding: Finding, case: Case, said: str) -> Finding:
    """State what the program refused. Where only the place of the error is known, it may be one value, not a pair."""
    if " " not in (first := _first_sentence(said)):
        return finding
    statement = _INSTRUCTION.split(first)[0]
    is_one_value = _ONE_VALUE.search(statement) and not _COMBINED.search(statement) and len(options_in(statement)) < 2
    if is_one_value and case.root.role == "ambiguous":
        finding = replace(case.recast(finding, "unknown-flag", ""), confidence=finding.confidence)
    return replace(finding, message=Text("the program refuses a setting: {said}", said=first))


def _is_plain(setting: Setting[object]) -> bool:
    """Whether there is a value that can be shown: a prompt or a key cannot."""
    if setting.value is None and not setting.given:
        return False
    return not masking.is_secret(setting.name) and not re.search(r"\s\S+\s|.{120}", str(setting.value))


def _logged_values(names: list[str], case: Case) -> Iterator[tuple[str, Setting[object]]]:
    """The values that the log shows: in a command, a pasted config or a dump of the arguments."""
    code = {frame.source for failure in case.failures for frame in failure.frames}
    errors = [line.strip() for failure in case.failures for line in failure.event.message.splitlines() if line.strip()]
    for name in names:
        flag = "--" + re.escape(name).replace("_", "[-_]")
        key = re.escape(name)
        forms = rf"""{flag}(?:=|[ ](?!--))|^[ ]{{0,8}}{key}(?::[ ]|=)|[ (]{key}=(?=\S+[,)])|['"]{key}['"]:[ ]"""
        pattern = re.compile(f"(?:{forms}){_VALUE}", re.MULTILINE)
        for parsed in case.reading.logs:
            text = parsed.opening
            for match in pattern.finditer(text) if name.rpartition("_")[2] in text else ():
                line = text[text.rfind("\n", 0, match.start() + 1) + 1 :].partition("\n")[0].strip()
                if not any(other in line for other in (*errors, *filter(None, code))) and "Warning" not in line:
                    origin = Origin("yaml", parsed.log.name, text.count("\n", 0, match.end()) + 1)
                    yield name, Setting(name, match["value"], origin)
                    break
