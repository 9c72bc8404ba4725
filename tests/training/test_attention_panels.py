import numpy as np
import pytest
from PIL import Image

from tests.support.commands import checkpoint, logged, results, triptych
from triptych import attend, load
from triptych.evaluation.scorer import sample_positions
from triptych.runs.config import parse_config
from triptych.storage.config_files import read_config


def test_each_validation_draws_the_same_examples_and_leaves_training_as_it_is(configs, tmp_path):
    for count in (0, 1):
        triptych("train", "-c", configs["documents"], "--run_dir", tmp_path / str(count), "--panels.examples", count)
    plain, run = tmp_path / "0", tmp_path / "1"
    np.testing.assert_equal(*({n: w.numpy() for n, w in checkpoint(r)["state_dict"].items()} for r in (plain, run)))
    rows = {row["step"]: row for row in logged(run) if "validation/loss" in row}
    assert [file.name for file in sorted((run / "attention").iterdir())] == [f"step-{step:07.0f}.png" for step in rows]
    assert not (plain / "attention").exists()
    data = parse_config([read_config(configs["documents"])]).build_data()
    split = data.corpus.splits["validation"]
    (text,) = data.corpus.take("input", split[sample_positions(len(split))[:1]])
    expected = attend(load(run), text).attention.entropies["encoder.0"]
    assert rows[results(run)["training"]["best_step"]]["attention/entropy/encoder.0"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("task", "pictures", "entropy"),
    [("joint", 3, "attention/translation/entropy/cross.0"), ("language_model", 1, "attention/entropy/decoder.0")],
)
def test_every_task_is_drawn(configs, tmp_path, task, pictures, entropy):
    flags = ("--panels.examples", 2, "--trainer.max_steps", 2, "--trainer.precision", "bf16-mixed")
    triptych("train", "-c", configs[task], "--run_dir", tmp_path, *flags)
    drawn = [np.asarray(Image.open(file)) for file in (tmp_path / "attention").iterdir()]
    assert len(drawn) == pictures
    assert all(picture.std() > 5 for picture in drawn)
    assert logged(tmp_path)[-1][entropy] > 0
