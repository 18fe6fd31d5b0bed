"""Facebook posts with scores on the Moral Foundations Questionnaire (Kennedy et al., 2021)."""

from typing import Any

from lightning_mil.data.table import TableDataModule
from lightning_mil.tables.cells import Table
from lightning_mil.tables.outcomes import TargetKind


class MFQDataModule(TableDataModule):
    """JSON Lines with a ``text`` list and five scores, or a posts table and a ``labels`` table.

    Args:
        label: Care, Fairness, Loyalty, Authority or Purity, or a list of them.
    """

    def __init__(
        self,
        path: Any = None,
        label: list[str] | str | None = "Care",
        target: TargetKind | dict[str, TargetKind] = "median",
        min_texts: int = 20,
        max_texts: int | None = 100,
        **kwargs: Any,
    ) -> None:
        limits: dict[str, Any] = {"min_texts": min_texts, "max_texts": max_texts}
        super().__init__(path, label=label, target=target, **limits, **kwargs)

    def bag_column(self, table: Table) -> str | None:
        return super().bag_column(table) or table.find("id")
