"""Schedules explained: as text, as a page, as data, and against each other."""
