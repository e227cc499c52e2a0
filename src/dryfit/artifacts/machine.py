"""The cards of this machine, as the NVIDIA driver reports them."""

from __future__ import annotations

import sys
from dataclasses import dataclass

AMPERE = (8, 0)


@dataclass(frozen=True)
class Gpu:
    name: str
    capacity_bytes: int
    capability: tuple[int, int] | None = None  # unknown where only a size was given

    @property
    def lacks_bf16(self) -> bool:
        return self.capability is not None and self.capability < AMPERE


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda: tuple[int, int] | None = None  # the newest CUDA that the driver runs


def this_machine() -> Machine:
    if sys.platform != "win32":
        import ctypes

        try:
            ctypes.CDLL("libnvidia-ml.so.1")  # what pynvml would load, after a slow import
        except OSError:
            return Machine()
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return Machine()
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        gpus = tuple(
            Gpu(
                _text(pynvml.nvmlDeviceGetName(handle)),
                pynvml.nvmlDeviceGetMemoryInfo(handle).total,
                tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
            )
            for handle in handles
        )
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()  # 1000 * major + 10 * minor
        return Machine(gpus, _text(pynvml.nvmlSystemGetDriverVersion()), (cuda // 1000, cuda % 1000 // 10))
    except pynvml.NVMLError:
        return Machine()
    finally:
        pynvml.nvmlShutdown()


def _text(value: str | bytes) -> str:
    """nvidia-ml-py gave bytes before 11.515."""
    return value.decode() if isinstance(value, bytes) else value
