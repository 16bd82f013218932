"""Which job and round an exported file is from."""

import json
from collections.abc import Mapping
from typing import Any

from fedge import __version__


def provenance(job_id: str, name: str, record: Mapping[str, Any]) -> dict[str, str]:
    """The metadata of every export, in any format. `record` is the round's."""
    return {
        "fedge.job": job_id,
        "fedge.name": name,
        "fedge.round": str(record["round"]),
        "fedge.metrics": json.dumps(record["metrics"]),
        "fedge.version": __version__,
    }
