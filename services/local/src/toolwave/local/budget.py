"""The budget service that a process uses: the one that its settings name, or its own."""

from collections.abc import Mapping
from pathlib import Path

from toolwave.common.settings import Settings
from toolwave.common.settings_sources import load_settings
from toolwave.wire.budget_link import BudgetLink, RemoteBudget
lazy from toolwave.budget.service import BudgetService


def load_budget(settings: Mapping[str, object], config: Path | None) -> BudgetLink:
    return budget_link(load_settings(settings, config))


def budget_link(settings: Settings) -> BudgetLink:
    if settings.budget_address:
        return RemoteBudget(settings.budget_address)
    return BudgetService(settings)
