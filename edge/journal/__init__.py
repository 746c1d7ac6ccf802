"""The SQLite record of sheets, jobs and events. docs/verdicts.md describes it."""
