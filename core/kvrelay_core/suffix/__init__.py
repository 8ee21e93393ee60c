"""Suffix drafts (arXiv 2411.04975): what followed a sequence's last tokens when they occurred before."""
