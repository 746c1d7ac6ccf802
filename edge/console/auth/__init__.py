"""The console's accounts, roles and sessions."""
