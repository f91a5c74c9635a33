"""One term of a SIDE logit: a prototype's activation times its weight, and where in the image it comes from."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sdk.errors import ModelError
from sdk.imaging.geometry import Box
from sdk.methods.side.maps import CellMap


@dataclass(frozen=True)
class Evidence:
    """One prototype's contribution to one class's logit.

    Attributes:
        prototype: The prototype's index.
        label: The class that the contribution counts for.
        activation: The prototype's activation in this image. Only mxpool can make it negative.
        weight: The prototype's weight for `label` in the scores sheet.
        contribution: `weight * activation`.
        box: The bounding box (x0, y0, x1, y1) of `mask`. For a model file with no maps, it is the cell of the peak
            that determines the activation's sign.
        counter_box: With mxpool, the cell of the opposite peak, if there is one. Otherwise None.
        counter_activation: That peak's value with its sign, or 0 if there is none.
        name: The name that a user has given to the prototype, if any.
        cell_map: The contribution by cell of the feature grid. None for a model file that release 0.2.0 or an earlier
            one exported.
    """

    prototype: int
    label: str
    activation: float
    weight: float
    contribution: float
    box: Box
    counter_box: Box | None = None
    counter_activation: float = 0.0
    name: str | None = None
    cell_map: CellMap | None = field(default=None, repr=False, compare=False)

    @property
    def title(self) -> str:
        """The prototype's name and index, for display."""
        return format_prototype_title(self.prototype, self.name)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The region that carries the contribution, as bool [height, width] of the upright image.

        Raises:
            ModelError: The model file has no maps.
        """
        return self._get_cell_map().compute_mask()

    def heatmap(self) -> NDArray[np.float32]:
        """Return a float32 [height, width] map of the upright image that sums to `contribution`.

        Raises:
            ModelError: The model file has no maps.
        """
        return self._get_cell_map().compute_heatmap()

    def _get_cell_map(self) -> CellMap:
        if self.cell_map is None:
            raise ModelError(
                "This evidence comes from a model file that has no maps, only peaks. Export its checkpoint again: "
                "sidelight export side.safetensors -o side.onnx"
            )
        return self.cell_map


def format_prototype_title(prototype: int, name: str | None) -> str:
    """Return a prototype's display name, which always includes its index."""
    return f"{name} (prototype {prototype})" if name else f"prototype {prototype}"
