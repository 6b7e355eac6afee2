"""Train and score scenes × variants × seeds."""
