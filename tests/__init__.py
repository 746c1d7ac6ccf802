"""The test suite. Its packages mirror the source, and `support` holds harnesses and fakes."""
