"""The commands of a standing consortium, and the jobs that its services run in other processes."""
