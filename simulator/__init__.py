"""A seeded virtual press and line scanner, for training, tests and the demo."""
