"""Signed, versioned archives that deliver models to an appliance. docs/updates.md specifies the format."""
