"""What dryfit tells the job's processes about the rehearsal, through one environment variable."""

from __future__ import annotations

import json
import os
from functools import lru_cache
from typing import NamedTuple, Sequence

VARIABLE = "DRYFIT_REHEARSAL"
STEPS = 2
DATA_SECONDS = 20  # the default for each dataset
MOST_DATA_SECONDS = 180  # to which the default stretches, if that is enough to finish the dataset
MOST_RANKS = 4  # unless one sequence- or tensor-parallel group is larger
# In the observation folder: how each rank's file of measurements begins, and a copy of a checkpoint by its whole paths.
MEASURED, CHECKPOINT = "measured-", "checkpoint"


class RehearsalPlan(NamedTuple):
    world: int | None  # of the real launch, where known
    group: int  # ranks that work on one batch together
    data_seconds: float  # for each dataset
    memory_bytes: int
    folders: list[str]  # that the shell lines before the program would have made
    compare: bool = False  # the first step is compared with another run's, so it must be repeatable
    baseline: bool = False  # this is that other run: no group, and one step only
    absent: Sequence[str] = ()  # GPU-only packages that an earlier run could not import
    unsharded: bool = False  # FSDP could not run on the CPU in an earlier run
    shows_gpus: bool = False  # the user's own code failed in an earlier run, in which it found no GPU
    id_field: str = ""  # of the batches, which is all that an earlier run trained on, and was not taken for the rows
    uncut: bool = False  # an earlier run failed on batches that were cut
    whole_epochs: bool = False  # in an earlier run, the loop asked for a batch after the rehearsal had ended its pass
    observation: str = ""  # the folder for the job's settings and rows
    proofs: bool = False  # the steps are measured for the proofs
    resume: bool = False  # one of the two runs that compare stopping and resuming with running on
    saved: str = ""  # in the second of those, the folder that holds the first one's checkpoint

    @property
    def ranks(self) -> int:
        """The fewest ranks that keep the layout: one whole group, and a second one if there are several."""
        groups = 1 if self.world is not None and self.world <= self.group else 2
        if groups * self.group > MOST_RANKS:
            groups = 1
        return groups if self.baseline else min(groups * self.group, self.world or groups * self.group)

    @property
    def sweeps(self) -> bool:
        """Whether this run passes over the data. A run that is only compared with another does not."""
        return not (self.baseline or self.resume)

    @property
    def measures(self) -> bool:
        """Whether the proofs apply. A rank of a parallel group holds only a piece of each row, or of the model."""
        return self.proofs and self.group == 1

    def encode(self) -> str:
        return json.dumps(self._asdict())


@lru_cache(maxsize=1)
def current() -> RehearsalPlan:
    return RehearsalPlan(**json.loads(os.environ[VARIABLE]))
