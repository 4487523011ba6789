"""Checking that a layer gives the same result split as in one piece."""
