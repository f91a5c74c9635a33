from pathlib import Path

from sdk.models.card import Card
from sdk.models.card_search import find_card


def test_find_card_agrees_with_the_runtime(side_file, explainer):
    assert find_card(side_file, Card) == explainer.card
    assert find_card(Path(__file__), Card) is None
