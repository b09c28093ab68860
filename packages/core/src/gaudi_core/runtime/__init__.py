"""One device, the process group, generators, the twin check and the run's record."""
