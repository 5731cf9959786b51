"""schedc."""
