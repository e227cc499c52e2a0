"""Pieces of logs, in the words of the programs that print them."""

import json
from pathlib import Path

SITE = "/opt/env/lib/python3.11/site-packages"
# Fragments rebuilt from public reports, each with its address. The causes are model-labelled.
REPORTS = [
    json.loads(line) for line in Path(__file__).with_name("public_reports.jsonl").read_text("utf-8").split("\n") if line
]

ASSERT = (
    "../aten/src/ATen/native/cuda/Indexing.cu:1292: indexSelectLargeIndex: block: [26,0,0], thread: [2,0,0] "
    "Assertion `srcIndex < srcSelectDimSize` failed.\n"
)
DEVICE_ASSERT = "RuntimeError: CUDA error: device-side assert triggered"
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
PEER_LOST = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:80"
OUT_OF_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB "
    "of which 1.10 GiB is free. Of the allocated memory 75.20 GiB is allocated by PyTorch, and 1.02 GiB is reserved by "
    "PyTorch but unallocated."
)
FINISH = "{'train_runtime': 81.2, 'train_samples_per_second': 22.1, 'train_loss': 1.2, 'epoch': 1.0}\n"


def traceback(error, *frames, caught=False):
    """Each frame is "file function source"; a file without a leading slash lies in site-packages."""
    lines = ["Traceback (most recent call last):"]
    for frame in ([] if caught else ["/srv/job/train.py <module> main()"]) + list(frames):
        file, function, *source = frame.split(" ", 2)
        lines.append(f'  File "{file if file.startswith("/") else f"{SITE}/{file}"}", line 42, in {function}')
        lines += [f"    {code}" for code in source]
    return "\n".join([*lines, error]) + "\n"


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def on_rank(rank, text):
    return prefixed(f"[rank{rank}]: ", text)


def steps(first, last):
    return "".join(
        f"{{'loss': {2 / step:.4f}, 'grad_norm': 1.5, 'epoch': 0.{step}}}\n" for step in range(first, last + 1)
    )


def timeout(rank, sequence=812, operation="ALLREDUCE", elements=4096):
    return (
        f"[rank{rank}]:[E908 05:24:11.571310624 ProcessGroupNCCL.cpp:629] [Rank {rank}] Watchdog caught collective "
        f"operation timeout: WorkNCCL(SeqNum={sequence}, OpType={operation}, NumelIn={elements}, NumelOut={elements}, "
        "Timeout(ms)=600000) ran for 600011 milliseconds before timing out.\n"
    )


def torchrun(code, local_rank=0):
    api = "site-packages/torch/distributed/elastic/multiprocessing/api.py"
    return (
        f"W0908 05:24:12.126000 2273 {api}:897] Sending process 2274 closing signal SIGTERM\n"
        f"E0908 05:24:12.961000 2273 {api}:869] failed (exitcode: {code}) local_rank: {local_rank} (pid: 2276) "
        "of binary: /opt/env/bin/python\n"
    ) + traceback(
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "/opt/env/bin/torchrun <module> sys.exit(main())",
        "torch/distributed/launcher/api.py launch_agent raise ChildFailedError(",
        caught=True,
    )
