"""Options: their table, and how flags, variables and the YAML file are read into it."""
