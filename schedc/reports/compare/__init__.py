"""Algorithms and codecs against each other, over payload sizes."""
