import csv

import triptych as api
from tests.support import tiny
from tests.support.commands import triptych
from tests.support.reading import translation


def test_every_training_target_fits_the_limit_of_its_source(tmp_path):
    rows = [(f"k{i}", " ".join([target] * 12)) for i, (_, target) in enumerate(tiny.pairs())]
    data = translation(tiny.write_table(tmp_path / "a.csv", rows, ["source", "target"]))
    (ratio, extra), (sources, targets) = data.description.length_limit, (side.lengths for side in data.sides)
    assert (targets > 3 * sources + 20).any()
    assert (targets < ratio * sources + extra).all()


def test_a_translation_that_reaches_the_limit_is_marked(trained, tmp_path):
    run, sources = trained("translation"), ["one", "one two three four five"]
    results = api.load(run)(sources, max_length=3)
    assert [result.get("truncated") for result in results] == [None, True]
    table = tiny.write_table(tmp_path / "a.csv", zip(sources), ["en"])
    printed = triptych("predict", run, table, "--max_length", 3)
    assert [row["truncated"].lower() for row in csv.DictReader(printed.out.splitlines())] == ["", "true"]
    assert "input '2' reached the limit" in printed.err
