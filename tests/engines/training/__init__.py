"""Tests of `engines.training`, and of the baselines that it is compared with."""
