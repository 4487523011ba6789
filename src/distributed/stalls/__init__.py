"""Explaining a run that has stopped making progress, or has lost a rank.

Each process has a `Watchdog`, whose threads look on from the side, so a step pays nothing. Through the store that the
ranks met by, any of them can ask for the `Whereabouts` of all (`survey.py`). `report.py` puts those into words.
"""
