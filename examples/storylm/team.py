"""The processes that `mpiexec` started, or this one alone."""

import os
from typing import Any

import kina
from common.arrays import leaves
from common.command import Refusal, optional

# What the launchers of MPICH and of Open MPI set.
_SIZE_VARIABLES = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]


class Team:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.leads = True  # Only the leader reads and writes files, and prints.

    def join(self, placement: str = "host") -> None:
        launched = max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)
        if launched == 1 and "PMIX_RANK" not in os.environ:
            return
        try:
            self._mpi = optional("mpi4py.MPI", "mpi")
        except RuntimeError:
            raise Refusal("mpi4py found no MPI library: install one, such as mpich") from None
        # This wrapper has no limit of 2 GiB on a message.
        self._world = optional("mpi4py.util.pkl5", "mpi").Intracomm(self._mpi.COMM_WORLD)
        self.rank, self.size, self.leads = self._world.rank, self._world.size, self._world.rank == 0
        if self.size < launched:
            raise Refusal("this mpiexec belongs to another MPI than the one that mpi4py loaded")
        neighbours = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        cores = os.sched_getaffinity(0)
        sharing = sum(bool(cores & theirs) for theirs in neighbours.allgather(cores))
        os.environ.setdefault("KINA_NUM_THREADS", str(max(len(cores) // sharing, 1)))
        if placement == "device":
            # A scheduler may show each process only its own GPU.
            os.environ.setdefault("KINA_GPU", str(neighbours.rank % max(kina.gpu_count(), 1)))

    def broadcast(self, value: Any) -> Any:
        """The leader's `value`."""
        return self._world.bcast(value) if self.size > 1 else value

    def add_up(self, tree: Any) -> None:
        """Replaces each array of a tree on the host by its sum over the processes."""
        if self.size > 1:
            for leaf in leaves(tree):
                self._world.Allreduce(self._mpi.IN_PLACE, leaf)

    def abort(self) -> None:
        """Ends the others, which would wait for this process for ever."""
        if self.size > 1:
            self._world.Abort(1)
