"""Helper processes: where work on a client's input runs, within a budget, so that it can be killed."""
