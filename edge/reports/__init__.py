"""Reports and exports built from the journal. See docs/verdicts.md."""
