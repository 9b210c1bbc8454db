"""What applying a config to a graph decides, on any device."""

from dataclasses import dataclass, field

from shark.annotate.config import Entry
from shark.graph.matmuls import MatmulShape
from shark.runtime.dispatches import Dispatch
from shark.runtime.packing import Packing


@dataclass(frozen=True)
class Plan:
    rows: dict[str, Dispatch] = field(default_factory=dict)  # by the label in each dispatch's location
    packings: dict[str, Packing] = field(default_factory=dict)  # by the name of the weight that each makes
    limits: dict[str, int] = field(default_factory=dict)  # the maxima that kernels need of dynamic dimensions
    entries: dict[MatmulShape, list[Entry]] = field(default_factory=dict)  # the settings of each op of a shape
