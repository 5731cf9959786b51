"""From a request to a schedule: passes, algorithms, the cost model and its bounds."""
