"""One device in each of the processes that torchrun, mpiexec or srun started."""
