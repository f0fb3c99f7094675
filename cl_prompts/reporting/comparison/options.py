"""The options of a report. Imports no plotting library, so that a sweep validates them early."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints, field_validator

from cl_prompts.reporting.scores import TITLES
from cl_prompts.utils.errors import build_unknown_name_error

SPLIT_ACCURACY = "split_accuracy"  # a column for each split of a grounding benchmark
COLUMN_TITLES = TITLES | {
    "forgetting": "Forgetting",
    SPLIT_ACCURACY: "Accuracy",
    "trained_parameters": "Trained parameters",
    "minutes": "Minutes",
}


class ReportOptions(BaseModel):
    """The keyword arguments of `report`, and the `[report]` table of a sweep file."""

    model_config = ConfigDict(extra="forbid")

    columns: list[str] = []
    names: dict[str, Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]] = {}

    @field_validator("columns")
    @classmethod
    def _validate_columns(cls, columns: list[str]) -> list[str]:
        for column in columns:
            if column not in COLUMN_TITLES:
                raise build_unknown_name_error("column", column, COLUMN_TITLES)
        return list(dict.fromkeys(columns))
