"""Watches a program on its rank, and reports each step as a trace. It changes no number."""
