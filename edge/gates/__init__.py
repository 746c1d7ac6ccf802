"""Reject gates. Each runs in its own process, so that inspection never delays a serial write."""
