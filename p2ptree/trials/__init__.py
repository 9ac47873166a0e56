"""Collectives whose answers are known: the logic of `p2ptree bench` and `p2ptree check`."""
