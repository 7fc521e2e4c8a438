"""The modelled machines. `Machines.install` puts them in place of the real ones, for a process's life."""
