"""The generator of the release history, against a package index on loopback."""

import random

import pytest
from packaging.version import Version

from dryfit.catalog.history import history, package_of
from dryfit.catalog.history.package import History
from dryfit.catalog.history.shard import StoredRelease
from dryfit.readers.linking.extraction import extract
from tests.support.registry import local_index
from tools.history import encoding, registry
from tools.history.generate import main

OLD = "def seed(worker):\n    return worker\n"
NEW = '\n\ndef seed(worker, rank):\n    raise ValueError(f"the rank {rank} is not in this process group")\n'
SELECTION = """
since = 2023-01-01
skip = ["*/tests/*"]
metadata = []

[packages.lib]
modules = ["lib"]
names = ["*/models/*"]
signatures = ["*/stable.py"]
extension = "lib/*.so"
"""


def versions(*texts):
    return tuple(map(Version, texts))


@pytest.fixture
def index(monkeypatch):
    with local_index() as (index, url):
        monkeypatch.setenv("PIP_INDEX_URL", url)
        monkeypatch.setattr(registry, "pip_settings", lambda: {"index-url": url})  # which saves starting pip
        index.publish("lib", "0.8", "2022-01-01", {"lib/__init__.py": ""})
        index.publish("lib", "0.9", "2022-12-01", {"lib/__init__.py": "", "lib/utils.py": OLD})
        index.publish("lib", "1.0", "2023-03-01", {"lib/__init__.py": "", "lib/utils.py": OLD}, ["dep>=1"])
        index.url = url
        yield index


def generate(folder, cache="cache", out="index", code=0, selection=SELECTION):
    (folder / "packages.toml").write_text(selection)
    paths = {"--selection": "packages.toml", "--index": out, "--cache": cache}
    assert main([word for option, name in paths.items() for word in (option, str(folder / name))]) == code
    return History("lib", folder / out / "lib.bin")


def test_the_package_index_is_that_of_pips_configuration(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = http://127.0.0.1:1/a\nretries = 7\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1:1/b")
    settings = registry.pip_settings()
    assert (settings["index-url"], settings["retries"]) == ("http://127.0.0.1:1/b", "7")


def test_it_records_when_things_came_and_went(tmp_path, index, monkeypatch):
    sources = {
        "lib/__init__.py": "",
        "lib/utils.py": NEW,
        "lib/stable.py": NEW,
        "lib/broken.py": "def (",
        "lib/models/one.py": "class OneModel(Base):\n    def forward(self): ...\n",
        "lib/tests/test_it.py": OLD,
        "lib/fast.cpython-311-x86_64-linux-gnu.so": "numpy.core._multiarray_umath",
        "lib/fast.pyi": "type Pair[T] = tuple[T, T]\ndef run[\n  T: list[int]\n](x): ...\n",
    }
    requires = ["dep>=2", "more; extra == 'gpu'", "pytest; extra == 'dev'", "fork @ https://example.org/fork.zip"]
    index.publish("lib", "1.1", "2023-06-01", sources, requires, "cp311-cp311-manylinux1_x86_64", yanked="broken")
    index.publish("lib", "1.2rc1", "2023-07-01", {})
    known = generate(tmp_path)
    new = known.newest
    assert known.versions == versions("0.9", "1.0", "1.1")
    release = known.release(Version("1.1+cu124"))
    assert (release.date, release.yanked, release.numpy, release.pythons) == ("2023-06-01", True, 1, (11,))
    assert (release.requires, release.extras) == (("dep>=2", "fork"), ('more; extra == "gpu"',))
    assert [tuple(era) for era in known.outlines("lib.utils")] == [
        (versions("0.9", "1.0"), extract(OLD, "lib.utils")),
        (versions("1.1"), extract(NEW, "lib.utils")),
    ]
    assert [each[:3] for each in known.raisers("the rank 3 is not in this process group")] == [
        ("lib.utils", "seed", (new,))
    ]
    assert known.outline("lib.stable", new).definitions["seed"].parameters.positional == ("worker", "rank")
    assert known.definers("OneModel") == known.definers("OneModel", new) == ["lib.models.one"]
    assert known.definers("OneModel", Version("1.0")) == known.definers("Other") == []
    assert "run" in known.outline("lib.fast", new, stub=True).definitions
    for module in ("lib.fast", "lib.broken", "lib.models", "lib.tests.test_it"):
        assert (known.with_module(module), known.outline(module, new)) == ((new,), None)
    assert known.is_newer(Version("1.2.dev0")) and not known.is_newer(Version("1.1+cpu"))
    monkeypatch.setenv("DRYFIT_HISTORY", str(tmp_path / "index"))
    assert (history("LIB").newest, package_of("lib.utils"), history("dep")) == (new, "lib", None)


def test_a_new_release_costs_one_read_and_gives_the_same_bytes_as_a_new_index(tmp_path, index):
    generate(tmp_path)
    index.publish("lib", "1.1", "2023-06-01", {"lib/__init__.py": "", "lib/utils.py": NEW})
    index.publish("lib", "0.9.1", "2023-07-01", {"lib/__init__.py": ""})
    index.pages["/simple/lib/"][2]["yanked"] = True
    index.sent.clear()
    known = generate(tmp_path, cache="another")
    assert {path.split("-")[1] for path, _ in index.sent if path.endswith(".whl")} == {"1.1", "0.9.1"}
    assert known.with_name("lib.utils", "seed") == versions("0.9", "1.0", "1.1")
    assert known.release(Version("1.0")).yanked
    generate(tmp_path, cache="third", out="whole")
    for name in ("lib.bin", "contents.txt"):
        assert (tmp_path / "index" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_other_settings_are_applied_to_old_releases_without_a_download(tmp_path, index):
    generate(tmp_path)
    index.sent.clear()
    known = generate(tmp_path, selection=SELECTION + 'light = ["*"]')
    assert known.outline("lib.utils", known.newest).is_light
    assert [path for path, _ in index.sent] == ["/simple/lib/"]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_large_wheel_is_read_in_parts_where_the_server_can(tmp_path, index, has_ranges):
    index.has_ranges = has_ranges
    index.publish("lib", "2.0", "2024-01-01", {"lib/utils.py": NEW, "lib/kernels.bin": bytes(12 << 20)})
    known = generate(tmp_path)
    assert known.outline("lib.utils", known.newest) == extract(NEW, "lib.utils")
    assert (sum(size for _, size in index.sent) < 3 << 20) is has_ranges


def test_a_source_archive_stands_in_for_a_wheel(tmp_path, index):
    requires = 'dep\n\n[:python_version < "3.9"]\nold\n\n[gpu]\nmore>=1\n'
    index.publish_source("lib", "2.0", "2024-01-01", {"src/lib/utils.py": NEW, "lib.egg-info/requires.txt": requires})
    known = generate(tmp_path)
    release = known.releases[-1]
    assert (release.requires, release.extras) == (("dep", 'old; python_version < "3.9"'), ('more>=1; extra == "gpu"',))
    assert known.outline("lib.utils", known.newest) == extract(NEW, "lib.utils")


def test_a_package_that_cannot_be_read_does_not_stop_the_others(tmp_path, index, capsys):
    index.publish("bad", "1.0", "2024-01-01", {})
    index.files["/files/bad-1.0-py3-none-any.whl"] = b"not an archive" * 9
    known = generate(tmp_path, code=1, selection=SELECTION.replace("metadata = []", 'metadata = ["gone", "bad"]'))
    assert known.newest == Version("1.0")
    said = capsys.readouterr().err
    assert "gone was not updated" in said and "bad was not updated" in said


def random_source(rng):
    lines = []
    for name in rng.choices("abcde", k=rng.randrange(6)):
        body = [f"def {name}(x{', y' * rng.randrange(2)}):", *["    x.call()"] * rng.randint(1, 3)]
        lines += [""] * rng.randrange(3) + rng.choice([body, [f"class {name.upper()}:", *(f"  {n}" for n in body)]])
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(15))
def test_any_history_is_read_back_as_it_was_written(tmp_path, seed, monkeypatch):
    rng, files, releases = random.Random(seed), {}, []
    monkeypatch.setattr(encoding, "_CHUNK_BYTES", 1500)
    for _ in range(8):
        files = {**files, **{name: extract(random_source(rng), name) for name in rng.sample("mnop", 2)}}
        files.pop(rng.choice("mnopqr"), None)
        releases.append(files)
    extras = encoding.Raw(encoding.encode([]))
    entries = [
        encoding.Entry(
            StoredRelease(str(n), "2024-01-01", "", (), extras), {m: encoding.Flat.of(files[m]) for m in files}
        )
        for n, files in enumerate(releases)
    ]
    (tmp_path / "lib.bin").write_bytes(data := encoding.to_bytes(entries, 5))
    assert encoding.from_bytes(data) == (entries, 5)
    known = History("lib", tmp_path / "lib.bin")
    for version, files in zip(known.versions, releases, strict=True):
        assert {name: known.outline(name, version) for name in known.modules(version)} == files
        assert known.definers("a", version) == sorted(name for name in files if "a" in files[name].definitions)
