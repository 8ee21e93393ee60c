"""`kvrelay simulate`: the real fleet and schedulers on a virtual clock, with measured step costs."""
