"""Placements, stages and bytes per device. Nothing here imports torch."""

from sharding.plan.budget import check_budget
from sharding.plan.planner import make_plan
from sharding.plan.types import Plan

__all__ = ["Plan", "check_budget", "make_plan"]
