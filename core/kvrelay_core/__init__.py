"""Pure logic shared by every role: no torch, no I/O, no clock."""
