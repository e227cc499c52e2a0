"""Ask the package that should supply a name or take a call which of its releases do."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, cached_property

from packaging.version import Version

from dryfit.catalog.history import history, indexed_packages, package_of
from dryfit.catalog.history.outline import ATTRIBUTE, CALL, DOUBLE_STAR, STAR, Parameters, Use
from dryfit.catalog.history.package import History
from dryfit.catalog.manifests import core_packages
from dryfit.logs.frames import Frame
from dryfit.logs.releases.running import RunningReleases
from dryfit.logs.releases.symptoms import AbsentAttribute, AbsentName, RefusedCall, Symptom
from dryfit.readers.linking.calls import callee_of, misfits
from dryfit.readers.linking.resolver import BoundMethod, Defined, Instance, Lacking, NameResolver
from dryfit.readers.linking.view import LinkedModule
from dryfit.readers.pins.installed import LAST_RESORT

BASE_PACKAGE = "transformers"  # most other libraries subclass its classes
LIBRARIES = (*core_packages(), "huggingface-hub")  # the frameworks build on these
# What the classes of a model's own code are built on, by the end of their names.
_BASES = {
    ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"): ("GenerationMixin", "PreTrainedModel"),
    ("Tokenizer",): ("PreTrainedTokenizerBase",),
}
_EXTENDED = ("Trainer", "Callback", "Collator", "Dataset")  # scripts name their subclasses as the frameworks do


def required_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


class Supply:
    """One package's side of a symptom. `holder` is the class or function that has the attribute or takes the call."""

    def __init__(self, symptom: Symptom, running: RunningReleases, home: History, holder: str = "") -> None:
        self.symptom, self.running, self.home, self.holder = symptom, running, home, holder
        self._resolver = cache(self._make_resolver)

    @cached_property
    def _classes(self) -> list[Defined]:
        """The holder and its base classes, in the release that ran."""
        resolver = self._resolver(self.home.package, self.running.version(self.home))
        return [base for each in self._holders(resolver) if each.is_class for base in resolver.order(each)[0]]

    @property
    def packages(self) -> list[History]:
        names = [self.home.package, *(each.module.package for each in self._classes)]
        return [known for name in dict.fromkeys(names) if (known := history(name))]

    @property
    def bases(self) -> list[Supply]:
        """A class that is newer than the name's removal never had it, but its base class did."""
        inherited = ((history(each.module.package), each.name) for each in self._classes if each.name != self.holder)
        return [Supply(self.symptom, self.running, known, name) for known, name in inherited if known]

    def setter(self) -> History | None:
        """The package of the holder or base class that sets the attribute on `self`, in the release that ran."""
        for each in reversed(self._classes):
            kinds = {binding.kind for binding in each.definition.bindings if binding.name == self.symptom.name}
            if kinds == {ATTRIBUTE}:
                return history(each.module.package)
        return None

    def holds(self, package: str, version: Version) -> bool | None:
        """Whether the name is there or the call binds, with one package in another release. None if not known."""
        resolver, symptom = self._resolver(package, version), self.symptom
        if isinstance(symptom, AbsentName):
            return _module_has(resolver, symptom)
        answers = [
            _class_has(resolver, holder, symptom.name)
            if isinstance(symptom, AbsentAttribute)
            else _binds(resolver, holder, symptom)
            for holder in self._holders(resolver)
        ]
        return True if True in answers else False if False in answers else None

    def works(self, package: str, version: Version) -> bool:
        return self.holds(package, version) is True

    def fails(self, package: str, version: Version) -> bool:
        return self.holds(package, version) is False

    def names(self, package: str, version: Version) -> list[str]:
        """What there is in place of the name: the holder's other names, or the callee's parameters."""
        resolver, symptom = self._resolver(package, version), self.symptom
        if isinstance(symptom, AbsentName):
            inner = (name.rpartition(".") for name in self.home.modules(version))
            found = [last for parent, _, last in inner if parent == symptom.module]
            module = resolver.view.module(symptom.module)
            if module and not symptom.is_module:
                found += resolver.names_in(module) + (resolver.names_in(module.stub) if module.stub else [])
                found += module.outline.definitions[""].words if module.outline else ()
            return found
        if isinstance(symptom, AbsentAttribute):
            return [name for holder in self._holders(resolver) for name in resolver.names_in(holder)]
        callees = (callee_of(resolver, _callable(resolver, each, symptom)) for each in self._holders(resolver))
        return [name for each in callees if each for name in each.parameters.positional + each.parameters.keyword_only]

    def decorators(self, package: str, version: Version) -> list[str]:
        resolver, symptom = self._resolver(package, version), self.symptom
        if not isinstance(symptom, RefusedCall):
            return []
        callees = (callee_of(resolver, _callable(resolver, each, symptom)) for each in self._holders(resolver))
        return [text for each in callees if each for text in each.function.definition.decorators]

    @cached_property
    def _around(self) -> set[str]:
        """The packages that the holder's base classes may come from."""
        release = self.home.release(self.running.version(self.home))
        needed = {required_name(line) for line in release.requires} if release and self.holder else set()
        return {self.home.package, *(needed & set(LIBRARIES))}

    def _make_resolver(self, package: str, version: Version) -> NameResolver:
        return NameResolver(self.running.view(self._around).swap({package: version}))

    def _holders(self, resolver: NameResolver) -> list[Defined]:
        version = resolver.view.version(self.home.package)
        names = self.home.definers(self.holder, version) if self.holder and version else []
        modules = (resolver.view.module(name) for name in names)
        return [Defined(module, self.holder) for module in modules if module]


class NeighbourSupply(Supply):
    """Any class beside the holder counts, since a release may hand out another class where it gave this one."""

    def _holders(self, resolver: NameResolver) -> list[Defined]:
        modules = filter(None, map(resolver.view.module, self.home.definers(self.holder)))
        inside = (Defined(each, name) for each in modules if each.outline for name in each.outline.definitions)
        return [each for each in inside if each.is_class]


def find_supplies(symptom: Symptom, running: RunningReleases, caller: Frame | None) -> Iterator[Supply]:
    """The packages that the symptom may be about, the likeliest first."""
    if isinstance(symptom, AbsentName):
        known = history(package_of(symptom.module) or "")
        yield from [Supply(symptom, running, known)] if known and known.has_outlines else []
        return
    is_own = caller is not None and not caller.is_framework
    is_defined = False
    for holder in _holder_names(symptom, caller):
        for known in _candidates(running):
            # A class of the user's own may share its name with one that a library keeps to itself.
            is_shown = caller is not None or known.package in LIBRARIES or running.is_stated(known.package)
            if (modules := known.definers(holder)) and (
                (is_shown and not is_own) or _is_public(known, holder, modules, running)
            ):
                is_defined = True
                yield Supply(symptom, running, known, holder)
    # A refused call names the class that defines the method, so no base class has refused it.
    if caller is None and not is_defined and isinstance(symptom, AbsentAttribute) and (base := history(BASE_PACKAGE)):
        inherited = (names for suffix, names in _BASES.items() if symptom.owner.endswith(suffix))
        yield from (Supply(symptom, running, base, name) for name in next(inherited, ()))
    if not is_defined and isinstance(symptom, AbsentAttribute) and (trainer := base_trainer(symptom.owner)):
        supply, home = Supply(symptom, running, *trainer), trainer[0]
        # A subclass can lack a name for reasons of its own, so with a traceback no older release is assumed.
        if trainer[1] != symptom.owner and (caller is None or supply.fails(home.package, running.version(home))):
            yield supply


def base_trainer(name: str) -> tuple[History, str] | None:
    """The library's trainer that a class is, or is named after: `MyGRPOTrainer` extends `GRPOTrainer`."""
    libraries = [known for known in map(history, LIBRARIES if name.endswith("Trainer") else ()) if known]
    endings = (name[start:] for start, letter in enumerate(name) if letter.isupper())
    return next(((known, ending) for ending in endings for known in libraries if known.definers(ending)), None)


def _holder_names(symptom: AbsentAttribute | RefusedCall, caller: Frame | None) -> list[str]:
    if symptom.owner or not isinstance(symptom, RefusedCall):
        return [symptom.owner]
    if symptom.function != "__init__":
        # Before Python 3.10 it may be a method, and a short name such as `log` is in every package.
        return [symptom.function] if "_" in symptom.function else []
    return re.findall(r"\b([A-Z]\w+)\(", caller.source if caller else "")[:2]  # Python 3.9 does not name the class


def _candidates(running: RunningReleases) -> Iterator[History]:
    """The packages of the frames, and then the others that may be installed."""
    stated = running.stated
    others = sorted(
        indexed_packages(), key=lambda name: (not stated.package(name), name != BASE_PACKAGE, name not in LIBRARIES)
    )
    for name in dict.fromkeys((*running.packages, *others)):
        if (name in running.packages or stated.has(name) is not False) and (known := history(name)):
            yield from [known] if known.has_outlines else []


def _is_public(known: History, name: str, modules: list[str], running: RunningReleases) -> bool:
    if known.package in running.packages and known.package != LAST_RESORT:
        return True
    top = modules[0].partition(".")[0]
    outline = known.outline(top, running.version(known))
    scope = outline.definitions[""] if outline else None
    is_exported = scope and (name in scope.words or any(binding.name == name for binding in scope.bindings))
    if not running.places and known.package not in LIBRARIES and name.endswith(_EXTENDED):
        return bool(is_exported)
    return bool(is_exported) or len(re.findall(r"[A-Z_]", name)) > 1


def _module_has(resolver: NameResolver, symptom: AbsentName) -> bool | None:
    view = resolver.view
    if not view.is_read(symptom.module):
        return None
    if symptom.is_module:
        return view.module(str(symptom)) is not None
    module: LinkedModule | None = view.module(symptom.module)
    if module is None or not (module.outline or module.stub):
        return False if module is None else None
    found = resolver.name_in(module, symptom.name)
    if found is not None:
        return not isinstance(found, Lacking)
    # A name that is only a string in the module may be a lazy export, or one that it refuses with a better message.
    is_declared = any(symptom.name in resolver.names_in(each) for each in (module, module.stub) if each)
    if symptom.name.startswith("_") and not is_declared:
        return None  # the index leaves out some modules' private names, and each model has its own copy of a helper
    return is_declared or bool(module.release and module.release[0].definers(symptom.name, module.release[1]))


def _class_has(resolver: NameResolver, holder: Defined, name: str) -> bool | None:
    if not holder.is_class or not _has_members(holder):
        return None
    return name in resolver.names_in(holder)


def _has_members(cls: Defined) -> bool:
    """The index has only the top-level names of some modules."""
    outline = cls.module.outline
    return bool(outline and (cls.definition.bindings or any("." in name for name in outline.definitions)))


def _callable(resolver: NameResolver, holder: Defined, call: RefusedCall) -> Defined | BoundMethod | None:
    if not holder.is_class or call.function == "__init__":
        return holder if not holder.is_class or _has_members(holder) else None
    found = resolver.step(Instance(holder, True), call.function)
    return found if isinstance(found, BoundMethod) else None


def _binds(resolver: NameResolver, holder: Defined, call: RefusedCall) -> bool | None:
    callee = callee_of(resolver, _callable(resolver, holder, call))
    if callee is None or not (callee.function.is_class or callee.function.definition.parameters):
        return None
    if call.keyword and not call.is_repeated:
        use = Use(CALL, "", 0, (), 0, (call.keyword,), STAR | DOUBLE_STAR)
        return all(each.callee.parameters.var_keyword for each in misfits(resolver, callee, use))
    parameters = callee.function.definition.parameters
    return None if parameters is None or call.is_repeated else takes(parameters, call)


def takes(parameters: Parameters, call: RefusedCall) -> bool:
    """Whether a function with these parameters, `self` included, would not have refused the call."""
    if call.keyword:
        return parameters.var_keyword or call.keyword in (*parameters.positional, *parameters.keyword_only)
    if call.given:
        return parameters.var_positional or len(parameters.positional) >= call.given
    return not {*parameters.positional[: parameters.required], *parameters.required_keywords} & set(call.missing)
