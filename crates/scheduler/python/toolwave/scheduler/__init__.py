"""The Rust scheduler: events and the time go in, commands come out."""

from toolwave.scheduler._native import MAX_CALLS, Config, Scheduler, Traits, plan

__all__ = ["MAX_CALLS", "Config", "Scheduler", "Traits", "plan"]
