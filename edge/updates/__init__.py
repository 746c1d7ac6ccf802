"""Installs the appliance's model bundles, and records which one is active."""
