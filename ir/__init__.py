"""The IR: topologies, specs, ops, step programs, and their text and explicit forms."""
