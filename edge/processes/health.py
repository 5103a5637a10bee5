"""The health functions of `states`."""

from edge.processes.states import can_infer, is_active, why_cannot_infer

__all__ = ["can_infer", "is_active", "why_cannot_infer"]
