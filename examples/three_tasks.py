"""Draws the README's picture from three published models: python examples/three_tasks.py docs/images/three-tasks.png"""

import sys
from pathlib import Path

from sklearn.datasets import load_sample_images

import triptych
from triptych.views.figures import side_by_side
from triptych.views.view import save_figure

REVIEW = (
    "I went in expecting the usual noisy sequel, and for half an hour that is what I got. The plot is thin, the "
    "villain explains himself twice, and every door has to slam. Then the two leads are left alone on "
    "a night ferry, and the film changes. They are wonderful together, the jokes start to land, and the last scene is "
    "the most moving thing I have seen all year. Go, and take someone who thinks they will hate it."
)
CAPTION = "Left: cross-attention, as the mean of all heads. Middle and right: relevance to the predicted class."
INPUTS = {
    "T5, English to German": ("google-t5/t5-small", "The children have eaten all the red cherries."),
    "DistilBERT": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", REVIEW),
    "ViT-B/16": ("google/vit-base-patch16-224", load_sample_images().filenames[0]),
}

found = [triptych.attend(triptych.load(model), item).attention for model, item in INPUTS.values()]
titles = [f"{name}: {each.prediction}" if each.attributions else name for name, each in zip(INPUTS, found, strict=True)]
save_figure(side_by_side(found, titles, CAPTION, most_words=200), Path(sys.argv[1]))
