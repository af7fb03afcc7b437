"""Runs cases from config to verdict."""
