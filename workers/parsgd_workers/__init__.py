"""What runs on Ray (coordinator, workers, their exchange) and the numerics below it."""
