"""Two models' tokens are matched by their place in the input."""

import torch

from triptych.inspection.attention import Attention, AttentionMap
from triptych.models.subjects import Labels
from triptych.views.page.matching import matches


def reading(labels, kinds=("encoder",), grid=None):
    maps = {kind: AttentionMap(torch.empty(0), [0], labels, labels) for kind in kinds}
    return Attention("", "", maps, {}, {}, grid=grid)


def test_tokens_match_where_one_model_cuts_the_text_and_the_other_drops_a_character():
    text = "one tw\u200bo 😀 one three"
    pieces = [(0, 3), (4, 6), (6, 7), (7, 8), (9, 10), (9, 10), (11, 14), (15, 17), (17, 20)]
    whole = reading(Labels.from_spans(text, pieces))
    end = Labels.from_spans(text, [(4, 6), (7, 8), (9, 10), (11, 14), (15, 20)], [False, False, True, False, False])
    cut = reading(Labels.control("[CLS]") + end + Labels.control("[SEP]"))
    assert matches(whole, "encoder", cut) == {"encoder": [None, 1, None, 2, 3, 3, 4, 5, 5]}
    assert matches(cut, "encoder", whole) == {"encoder": [0, 1, 3, 4, 6, 7, 8]}


def test_a_translators_output_is_not_matched_with_an_input():
    labels = Labels.from_spans("a b", [(0, 1), (2, 3)])
    translator = reading(labels, ("cross", "encoder", "decoder"))
    assert matches(reading(labels), "encoder", translator) == {"encoder": [0, 1]}
    assert matches(translator, "cross", translator) == {"cross": [0, 1], "decoder": [0, 1]}


def test_a_patch_matches_the_one_under_its_centre():
    coarse = reading(Labels.control(*"abcd"), grid=(2, 2))
    fine = reading(Labels.control("[CLS]", *map(str, range(36))), grid=(6, 6))
    assert matches(coarse, "encoder", fine) == {
        "encoder": [1 + 6 * row + column for row in (1, 4) for column in (1, 4)]
    }
    found = matches(fine, "encoder", coarse)["encoder"]
    assert found == [None, *[0, 0, 0, 1, 1, 1] * 3, *[2, 2, 2, 3, 3, 3] * 3]
