"""From a topology to a checked forest of reduction trees."""

from p2ptree.planning.model import Edge, Plan, Rung, Tree

__all__ = ["Edge", "Plan", "Rung", "Tree"]
