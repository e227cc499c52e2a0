"""The rules that hold for ms-swift only."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dryfit.causes import defects
from dryfit.causes import defects_swift as known
from dryfit.context import Context
from dryfit.edits import RemoveOption, Require, SetEnv, SetOption
from dryfit.frameworks.own_templates import check_markers
from dryfit.frameworks.swift import datasets, models, templates
from dryfit.frameworks.swift.invocation import Invocation, versions_of
from dryfit.frameworks.swift.job import gpus_per_rank
from dryfit.frameworks.swift.program import TRAINING
from dryfit.frameworks.trainer import conflict
from dryfit.job.spec import Job
from dryfit.options.spelling import similar
from dryfit.report import Checked, Evidence, Finding, Fix, Outcome, Skipped
from dryfit.setting import Setting
from dryfit.text import Text, join

SEQUENCE = Text("sequence parallelism against ms-swift's release", "序列并行与 ms-swift 版本")
OPTIONS = Text("ms-swift's options against each other", "ms-swift 选项之间的搭配")


def check(run: Invocation, context: Context) -> Iterator[Outcome]:
    job = context.job
    yield from _names(run)
    if run.subcommand in TRAINING:
        yield from _sequence_parallel(run, job)
        yield from _packages(run, job)
        yield Checked(OPTIONS)
        yield from _respelt(run)
        yield from _required(run, job)
        yield from _conflicts(run, job)
        yield from _devices(job)
    if job.task != "other" and datasets.uses_chat_template(run):
        yield from _template(run, context)


def _sequence_parallel(run: Invocation, job: Job) -> Iterator[Outcome]:
    size, method = job.parallel.sequence, job.method.value
    if (size.value or 1) == 1 or method is None:
        return
    found = [defects.sequence_parallel_defect(release, method) for release in run.releases]
    if any(found) and not all(found):
        reason = Text(
            "it is unsound before ms-swift 3.4.1, and the job's version is not known; pass --python or --requirements",
            "ms-swift 3.4.1 之前的实现不可靠，而任务所用版本未知；请传入 --python 或 --requirements",
        )
        yield Skipped(SEQUENCE, reason)
        return
    yield Checked(SEQUENCE)
    distinct = [defect for defect in dict.fromkeys(found) if defect]
    if not distinct:
        return
    versions, name = versions_of(run.environment), known.describe(run.releases)
    spans = [
        known.describe([r for r, d in zip(run.releases, found, strict=True) if d is defect]) for defect in distinct
    ]
    told = (Text(f"{span} {d.effect}.", f"{span.zh} {d.effect.zh}。") for span, d in zip(spans, distinct, strict=True))
    # With flash attention, supervised training is right if xtuner patches the model, which its version does not tell.
    may_work = distinct == [defects.XTUNER_ATTENTION] and "flash" in (job.model.attention.value or "")
    yield Finding(
        cause="sequence-parallel-mismatch",
        severity="warning" if may_work else "error",
        confidence="possible" if may_work else "certain" if versions["ms-swift"] else "likely",
        message=Text(
            f"sequence_parallel_size {size.value} does not work for {method} in {name}",
            f"{name.zh} 的 {method} 不能正确使用 sequence_parallel_size {size.value}",
        ),
        explanation=join(told),
        facts={"value": size.value, "limit": 1, "method": method, "ms-swift": [str(r) for r in run.releases]},
        evidence=(Evidence.of(size), *([Evidence.of(job.method)] if job.method.given else []), _release(run)),
        fixes=defects.sequence_parallel_fixes(versions, run.options.settings, method),
    )


def _release(run: Invocation) -> Evidence:
    name, package = known.describe(run.releases), run.environment.package("ms-swift")
    if package and package.version:
        return Evidence(name, str(package.file) if package.line else None, package.line)
    return Evidence(Text(f"{name}, going by the job's flags and packages", f"{name.zh}（根据任务的参数和依赖推断）"))


def _packages(run: Invocation, job: Job) -> Iterator[Finding]:
    """What the code needs beyond what it declares; and what it declares, where no metadata is there to say it."""
    versions = versions_of(run.environment)
    if not versions["ms-swift"]:
        return
    declared = known.declared(run.release)
    needs = defects.undeclared_needs(run.release, job.method.value, (job.parallel.sequence.value or 1) > 1)
    unread = run.environment.interpreter is None and run.release <= known.LATEST
    for name in known.PACKAGES:
        version, allowed = versions[name], declared[name] & SpecifierSet(needs.get(name, ""))
        if version is None or name not in job.packages or version in allowed:
            continue
        if version in declared[name] or unread:
            yield _mismatch(run, name, version, allowed, certain=version in declared[name])


def _mismatch(run: Invocation, name: str, version: Version, allowed: SpecifierSet, certain: bool) -> Finding:
    package, spec = run.environment.package(name), f"{name}{allowed}"
    return Finding(
        cause="package-version-mismatch",
        severity="error" if name in ("trl", "transformers") else "warning",
        confidence="certain" if certain else "likely",
        message=Text(
            f"the job has {name} {version}, but ms-swift {run.release} needs {spec} for it",
            f"任务使用 {name} {version}，而 ms-swift {run.release} 运行它需要 {spec}",
        ),
        facts={"package": name, "installed": str(version), "required": str(allowed)},
        evidence=(
            _release(run),
            Evidence(f"{name} {version}", *((str(package.file), package.line) if package and package.line else ())),
        ),
        fixes=(Fix(f"pip install '{spec}'", (Require((spec,)),)),),
    )


def _bad_value(setting: Setting[object], release: str, fix: Fix) -> Finding:
    return Finding(
        cause="unknown-flag",
        message=Text(
            f"{release} has no {setting.name} {setting.value}", f"{release} 中没有 {setting.name} {setting.value}"
        ),
        facts={"flag": setting.name, "value": setting.value},
        evidence=(Evidence.of(setting),),
        fixes=(fix,),
    )


def _set(setting: Setting[object], value: object) -> Fix:
    return Fix(known.describe_edits([SetOption(setting, value)]), (SetOption(setting, value),))


def _respelt(run: Invocation) -> Iterator[Finding]:
    for name, values in known.RESPELT.items():
        setting = run.options.text(name)
        if run.releases[0].major >= 3 and setting.value in values:
            yield _bad_value(setting, known.describe(run.releases), _set(setting, values[setting.value]))


def _names(run: Invocation) -> Iterator[Finding]:
    for flag, kind in (("template", "template"), ("model_type", "model")):
        setting = run.options.text(flag)
        names = models.known_names(kind, run.environment) if setting.value else frozenset()
        if names and setting.value not in names and not datasets.is_extended(run):
            near = similar(setting.value or "", names)
            listed = ", ".join(near) or Text("the documentation's list", "文档中的列表")
            advice = join([Text(f"choose a {flag} from: ", f"从中选择 {flag}："), listed], "")
            yield _bad_value(setting, known.describe(run.releases), Fix(advice))


def _required(run: Invocation, job: Job) -> Iterator[Finding]:
    """An option whose name or value only the cluster knows may be the one that seems to be missing."""
    if run.before("3.0") or any(word.text is None for word in job.command.args) or run.options.unknown:
        return
    sources = {"model": ("adapters", "resume_from_checkpoint"), "dataset": ("cached_dataset",)}
    for name, others in sources.items():
        if not run.options.get(name, *others).given:
            program = job.command.program
            yield Finding(
                cause=f"{name}-not-found",
                message=Text(f"swift {run.subcommand} needs --{name}", f"swift {run.subcommand} 需要 --{name}"),
                evidence=(Evidence(f"{program.raw} {run.subcommand}", program.file, program.line),),
                fixes=(Fix(Text(f"add --{name}", f"加上 --{name}")),),
            )


def _conflicts(run: Invocation, job: Job) -> Iterator[Finding]:
    options, method, attention = run.options, job.method.value, run.options.text("attn_impl")
    flat = next((s for s in map(options.boolean, ("packing", "padding_free")) if s.value), None)
    if flat and run.releases[0] >= Version("3.5") and attention.known and "flash" not in (attention.value or ""):
        message = Text(f"{flat.name} needs flash attention", f"{flat.name} 需要 flash attention")
        off = conflict(message, flat, fix=SetOption(flat, False))
        yield replace(
            off, evidence=(*off.evidence, Evidence.of(attention)), fixes=(*off.fixes, _set(attention, "flash_attn"))
        )
    if flat and run.releases[0] >= Version("3.7") and method in ("cpo", "orpo", "simpo", "rm", "ppo"):
        message = Text(f"{method} cannot use {flat.name}", f"{method} 不支持 {flat.name}")
        yield conflict(message, flat, job.method, fix=SetOption(flat, False))
    reference = options.text("ref_model")
    if reference.value and method and (job.lora or method in ("cpo", "orpo", "simpo")) and run.releases[0].major >= 4:
        message = Text("ref_model is refused with LoRA, CPO and ORPO", "LoRA、CPO 和 ORPO 不接受 ref_model")
        yield conflict(message, reference, job.method, fix=RemoveOption(reference))
    lazy, streaming, steps = (
        options.boolean("lazy_tokenize"),
        options.boolean("streaming"),
        options.integer("max_steps"),
    )
    if lazy.value and streaming.value and run.releases[0].major >= 4:
        message = Text("lazy_tokenize cannot be used with streaming", "lazy_tokenize 不能与 streaming 同时使用")
        yield conflict(message, lazy, streaming, fix=RemoveOption(lazy))
    if streaming.value and steps.known and (steps.value or -1) < 0:
        message = Text(
            "a stream has no length, so streaming needs max_steps", "流式数据没有长度，streaming 需要 max_steps"
        )
        yield conflict(message, streaming, steps, fix=SetOption(streaming, False))
    vllm, mode = options.boolean("use_vllm"), options.text("vllm_mode")
    if (
        method in ("grpo", "gkd")
        and vllm.value
        and mode.known
        and not mode.value
        and run.releases[0] >= Version("3.12")
    ):
        message = Text("use_vllm needs a vllm_mode", "use_vllm 需要同时设置 vllm_mode")
        yield conflict(message, vllm, mode, fix=SetOption(mode, "colocate"))
    truncation = options.text("truncation_strategy")
    if method == "grpo" and truncation.value in ("right", "split") and run.releases[0].major >= 4:
        message = Text("GRPO can only cut prompts on the left, or drop them", "GRPO 只能从左侧截断提示，或将其丢弃")
        yield conflict(message, truncation, job.method, fix=SetOption(truncation, "left"))
    if run.options.get("deepspeed").value and run.options.get("fsdp").given:
        message = Text("DeepSpeed and FSDP are both on", "DeepSpeed 和 FSDP 同时开启")
        yield conflict(message, options.get("deepspeed"), options.get("fsdp"), fix=RemoveOption(options.get("fsdp")))


def _devices(job: Job) -> Iterator[Finding]:
    share, ranks = gpus_per_rank(job), job.parallel.processes
    sharded = job.parallel.engine != "ddp"
    if share is None or share <= 1 or (share.is_integer() and not sharded):
        return
    visible = round(share * (ranks.value or 1))
    uneven = Text(
        "ms-swift deals the visible GPUs out evenly among its ranks.", "ms-swift 会把可见的 GPU 平均分给各进程。"
    )
    spread = Text(
        "With two or more GPUs for each rank, ms-swift spreads the model over them, which DeepSpeed and FSDP refuse.",
        "每个进程分到两块以上 GPU 时，ms-swift 会把模型分布到这些 GPU 上，而 DeepSpeed 和 FSDP 不允许这样做。",
    )
    devices = [setting for name, setting in job.command.env.items() if name.endswith("VISIBLE_DEVICES")]
    edits = () if job.command.launcher else (SetEnv("NPROC_PER_NODE", str(visible)),)
    yield Finding(
        cause="incompatible-options" if share.is_integer() else "gpu-assignment",
        message=Text(
            f"{visible} GPUs are visible, but the number of ranks is {ranks.value}",
            f"可见 GPU 有 {visible} 块，而进程数是 {ranks.value}",
        ),
        explanation=spread if share.is_integer() else uneven,
        facts={"value": ranks.value, "limit": visible},
        evidence=tuple(map(Evidence.of, (*devices, ranks))),
        fixes=(
            Fix(
                Text(
                    f"start {visible} ranks: NPROC_PER_NODE={visible}",
                    f"启动 {visible} 个进程：NPROC_PER_NODE={visible}",
                ),
                edits,
                Text("each step sees more records", "每一步处理的样本变多"),
            ),
        ),
    )


def _template(run: Invocation, context: Context) -> Iterator[Outcome]:
    setting = run.options.text("template", "template_type")
    name, sure = datasets.template_name(run, context.job.model.source.value)
    if name and sure and not datasets.is_extended(run):
        template = templates.find(name, run.release, run.environment)
        texts = {other: known_one.text for other, known_one in templates.COMMON.items() if other != name}
        yield from check_markers(
            setting, {**texts, name: template.text} if template else texts, name, context.tokenizer
        )
