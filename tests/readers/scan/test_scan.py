import gzip
import json
import resource
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import psutil
import pyarrow
import pyarrow.parquet
import pytest

from dryfit.core.errors import Unreadable
from dryfit.core.job import DataSpec
from dryfit.core.setting import Setting
from dryfit.readers.data.records import read_records
from dryfit.readers.data.records.streams import plain_name
from dryfit.readers.scan import Place, processes, scan
from dryfit.readers.scan.shard import Task, scan_shard
from dryfit.readers.scan.sharding import data_files, shards
from dryfit.readers.scan.split_bad_records import set_aside
from tests.support.encoders import Answers


def spec_of(*files, **options):
    return DataSpec(source=Setting("data", "train"), files=files, **{"encoder": Answers(), **options})


def records_of(found):
    return {fault.cause: [place.record for place in tally.first] for fault, tally in found.faults.items()}


def test_every_record_is_reached_and_numbered_across_shards(corpus, tokenizer):
    seen = []
    grown = tokenizer.with_tokens(["<new>"])
    found = scan(spec_of(corpus), grown, id_limit=tokenizer.size, progress=lambda *done: seen.append(done))
    assert (found.records, found.rows) == (9000, 8998)
    assert records_of(found) == {"dataset-corrupt": [4001], "dataset-schema": [6001], "token-id-out-of-range": [8001]}
    assert found.longest_at == Place(corpus, 8001)
    assert (found.count_over(1300), found.longest_rows(1), found.quirks["blank"].record) == (1, [found.longest], 6001)
    assert seen == sorted(seen) and len(seen) > 5 and seen[-1] == (corpus.stat().st_size,) * 2


@pytest.mark.parametrize("forks", [False, True])
@pytest.mark.parametrize("dies", [False, True])
def test_a_worker_gives_what_this_process_would_even_if_it_dies(corpus, tokenizer, monkeypatch, dies, forks):
    monkeypatch.setattr(processes, "_has_one_thread", lambda: forks)
    task, planned = Task(Answers(limit=600), tokenizer), list(shards(data_files(spec_of(corpus))))[:5]
    before = psutil.Process().children()

    def once_the_worker_is_up():
        if not forks:
            worker_up.call_args.args[0]._queued[0].result()
        for index, shard in enumerate(planned):
            if dies and index == 1:
                next(child for child in psutil.Process().children() if child not in before).kill()
            yield shard

    submit = processes._Worker.submit
    with mock.patch.object(processes._Worker, "submit", autospec=True, side_effect=submit) as worker_up:
        results = [found for _, found in processes.scan_shards(task, once_the_worker_is_up(), 2)]
    assert worker_up.call_count > 1
    assert results == [scan_shard(task, shard) for shard in planned]
    assert psutil.Process().children() == before


def test_only_a_process_with_one_thread_is_forked():
    program = """
import threading
from dryfit.readers.scan.processes import _has_one_thread
print(_has_one_thread())
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(_has_one_thread())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "False"]


def test_an_unguarded_script_runs_once_and_its_own_encoder_works(corpus, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import pathlib
from dryfit.core.encoding import Encoded
from dryfit.core.job import DataSpec
from dryfit.readers.scan import scan
class Own:
    def encode(self, records, tokenizer):
        return Encoded()
print(scan(DataSpec(source=None, files=(pathlib.Path({str(corpus)!r}),), encoder=Own()), None).records)
""")
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("9000\n", "")


RECORDS = [{"prompt": "why " * (i % 50), "answer": None if i % 1000 == 7 else "so"} for i in range(3000)]


def write(path):
    text = json.dumps(RECORDS) if path.suffix == ".json" else "\n".join(map(json.dumps, RECORDS))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path, row_group_size=700)
    elif path.suffix == ".csv":
        path.write_text("prompt,answer\n" + "".join(f"{r['prompt']}.,{r['answer'] or ''}\n" for r in RECORDS))
    else:
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.gz", "a.parquet", "a.csv"])
def test_faulty_records_are_found_and_set_aside_in_each_format(tmp_path, name):
    path = write(tmp_path / name)
    assert records_of(scan(spec_of(path), None)) == {"dataset-schema": [8, 1008, 2008]}
    assert sum(shard.size for shard in shards(data_files(spec_of(path)), step=99)) == path.stat().st_size
    kept, aside = (tmp_path / f"{part}-{plain_name(path)}" for part in ("kept", "aside"))
    assert list(set_aside(spec_of(path), None, path, ["dataset-schema"], kept, aside)) == [8, 1008, 2008]
    assert list(read_records(kept)) == [record for record in read_records(path) if record["answer"]]
    assert [record["answer"] for record in read_records(aside)] == [None] * 3


def test_each_file_numbers_its_own_records_and_first_ends_the_scan(tmp_path):
    spec = spec_of(write(tmp_path / "a.jsonl"), write(tmp_path / "b.parquet"))
    found = scan(replace(spec, first=3008), None)
    (tally,) = found.faults.values()
    assert (found.records, tally.count, tally.first[-1]) == (3008, 4, Place(tmp_path / "b.parquet", 8))


def test_a_broken_line_past_the_records_that_are_used_still_stops_the_load(tmp_path):
    path = write(tmp_path / "a.jsonl")
    path.write_text(path.read_text() + "\n{")
    assert records_of(scan(spec_of(path, first=5), None)) == {"dataset-corrupt": [3001]}


UNDER_CAP = """
import pathlib, sys
from dryfit.core.errors import Unreadable
from dryfit.core.job import DataSpec
from dryfit.readers.scan import scan
for name in sys.argv[1:]:
    try:
        scan(DataSpec(source=None, files=(pathlib.Path(name),)), None)
    except Unreadable as error:
        print("limit" in error.message and error.cause is None)
"""


def test_endless_lines_and_nesting_are_refused_under_a_cap_on_memory(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (700 << 20, 700 << 20))

    gigabytes = gzip.compress(b"a" * (1 << 24), 1) * 256
    files = {
        "line.jsonl.gz": gzip.compress(b'{"text": "') + gigabytes,
        "string.json.gz": gzip.compress(b'[{"text": "') + gigabytes,
        "cell.csv.gz": gzip.compress(b"text\n") + gigabytes,
        "line.txt.gz": gigabytes,
        "deep.jsonl": b'{"a":' * 100_000,
        "deep.json": b"[" * 100_000,
        "less deep.jsonl": b'{"a":' * 120 + b"1" + b"}" * 120,
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-c", UNDER_CAP, *files]
    run = subprocess.run(command, cwd=tmp_path, preexec_fn=cap, capture_output=True, timeout=120)
    assert run.stdout.split() == [b"True"] * len(files), run.stderr.decode()[-500:]


def test_a_file_that_is_missing_and_a_name_that_is_unknown(tmp_path):
    unknown = DataSpec(source=Setting("data", None, known=False))
    for spec, cause in (
        (spec_of(tmp_path / "no.jsonl"), "dataset-not-found"),
        (spec_of(), "dataset-not-found"),
        (unknown, None),
    ):
        with pytest.raises(Unreadable) as raised:
            scan(spec, None)
        assert raised.value.cause == cause
