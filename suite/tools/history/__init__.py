"""Runs in, series over commits and their change points out: pure functions."""
