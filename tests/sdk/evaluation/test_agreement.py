import numpy as np
import pytest

from sdk.evaluation.agreement import TOLERANCES, compare_predictions
from sdk.methods.side.maps import CellMap, encode_cells


def create_prediction(cells=(1, 1, 0, 0), status="decided", novelty=0.5):
    """Return a prediction with one prototype on a 1 × 4 grid, or with no evidence if `cells` are all 0."""
    cell_map = CellMap(np.array([cells], np.float32), (0, 0), (0, 0, 4, 1), (4, 1))
    item = {
        "prototype": 0,
        "label": "a",
        "contribution": sum(cells),
        "box": [0, 0, 4, 1],
        "map": encode_cells(cell_map),
    }
    evidence = {"evidence": [item], "grid": [1, 4]} if any(cells) else {"evidence": [], "grid": None}
    return {"label": "a", "score": 0.9, "status": status, "novelty": novelty, **evidence}


@pytest.mark.parametrize(
    ("cells", "map_error", "boxes"),
    [((1, 1, 0, 0), 0, 1), ((2, 0, 0, 0), 1, 1), ((0, 1, 1, 0), 1, 0), ((0, 0, 1, 1), 2, 0)],
)
def test_compare_predictions_measures_maps_and_region_overlap(cells, map_error, boxes):
    agreement = compare_predictions([(create_prediction(cells), create_prediction())])
    assert (agreement.contribution_error, agreement.map_error, agreement.boxes) == (0, map_error, boxes)


def test_compare_predictions_accepts_an_image_with_no_evidence():
    empty = create_prediction((0, 0, 0, 0))
    agreement = compare_predictions([(create_prediction((0.25, 0, 0, 0)), empty), (create_prediction(),) * 2])
    assert (agreement.contribution_error, agreement.boxes) == (0.125, 1)


def test_int8_tolerance_rejects_one_more_unknown_image_in_ten():
    ordinary = create_prediction(novelty=0.9)
    pairs = [(create_prediction(status="unknown", novelty=1), ordinary), *[(ordinary, ordinary)] * 9]
    assert compare_predictions(pairs).list_violations(TOLERANCES["int8"]) == ["unknown error 0.100, over 0.05"]
