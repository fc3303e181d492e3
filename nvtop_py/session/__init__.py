"""The loop that takes messages, runs the rules, and sends alerts and requests."""
