import numpy as np
import onnxruntime
import pytest
import transformers as hf
from scipy.stats import spearmanr
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

from tests.support import tiny
from tests.support.commands import refusal, results, triptych
from tests.support.reading import content, documents, warnings
from triptych import InputError, load

PRICES = {"food": 1000, "sport": 3000, "weather": 5000, "blue": 1000, "green": 3000, "red": 5000}
ROWS = [(text, PRICES[label] + 1.25 * n) for n, (text, label) in enumerate(tiny.documents())]
TEXTS = [text for text, _ in ROWS]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prices")
    files = sorted(tiny.write_images(folder / "photos").glob("*/*"))
    rows = [(file, PRICES[file.parent.name] + 1.25 * n) for n, file in enumerate(files)]
    return {
        "documents": (tiny.write_table(folder / "texts.csv", ROWS, ("text", "price")), ROWS),
        "images": (tiny.write_table(folder / "photos.csv", rows, ("path", "price")), rows),
    }


@pytest.mark.parametrize("task", ["documents", "images"])
def test_it_learns_and_is_scored_in_the_targets_own_units(configs, tables, tmp_path, task):
    (table, rows), run = tables[task], tmp_path / "run"
    triptych("train", "-c", configs[task], "--data.path", table, "--trainer.max_epochs=8", "--run_dir", run)
    expected = [value for _, value in rows]
    assert results(run)["metrics"]["test/rmse"] < 0.5 * np.std(expected)
    assert (run / "scatter.png").is_file()
    found = [own["value"] for own in triptych("predict", run, table, "--json").objects]
    (report,) = triptych("evaluate", run, "--data.path", table, "--json", "--picture", tmp_path / "a.png").objects
    oracles = {"rmse": root_mean_squared_error, "mae": mean_absolute_error, "spearman": lambda *a: spearmanr(*a)[0]}
    for name, oracle in oracles.items():
        low, high = report["intervals"][f"test/{name}"]
        assert low < report["metrics"][f"test/{name}"] == pytest.approx(oracle(expected, found), rel=1e-4)
        assert report["metrics"][f"test/{name}"] < high
    mean, _ = load(run).classes.scale
    assert report["baselines"]["mean"]["test/mae"] == pytest.approx(np.abs(np.array(expected) - mean).mean())
    assert (tmp_path / "a.png").is_file()
    assert "largest errors" in triptych("evaluate", run).out
    assert "gives a number" in refusal("predict", run, table, "--top_k", 2)
    triptych("export", run, tmp_path / "model")
    assert [own["value"] for own in load(tmp_path / "model")([given for given, _ in rows])] == pytest.approx(found)
    triptych("attend", run, rows[0][0], "--output", tmp_path / "a.html")


def test_fine_tuning_starts_as_a_probe_and_exports_its_units(configs, tables, published, tmp_path):
    flags = "-c", configs["documents"], "--data.path", tables["documents"][0], "--trainer.max_steps=2"
    triptych("train", *flags, "--model.pretrained", published("bert-mlm"), "--run_dir", run := tmp_path / "run")
    assert results(run)["probe"]["cross_validated_rmse"] > 0
    assert triptych("evaluate", run, "--json").objects[0]["baselines"].keys() == {
        "mean",
        "linear_probe",
        "tfidf_linear",
    }
    triptych("export", run, folder := tmp_path / "theirs", "--format", "transformers")
    expected = pytest.approx([own["value"] for own in load(run)(TEXTS[:4])], rel=1e-4)
    assert [own["score"] for own in hf.pipeline("text-classification", folder)(TEXTS[:4])] == expected
    # Its head is kept, though it now gives the target's units and training wants standardised ones.
    still = "--model.optimizer.lr=1e-12", "--model.pretrained", folder
    triptych("train", *flags, *still, "--run_dir", tmp_path / "again")
    assert [own["value"] for own in load(tmp_path / "again")(TEXTS[:4])] == expected


@pytest.mark.slow
def test_onnx_gives_the_values(configs, tables, tmp_path):
    triptych("train", "-c", configs["documents"], "--data.path", tables["documents"][0], "--run_dir", tmp_path / "run")
    triptych("export", tmp_path / "run", tmp_path / "onnx", "--format", "onnx")
    model, session = load(tmp_path / "run"), onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    (found,) = session.run(["values"], {"tokens": model.description.batch(model.encode(TEXTS[:3])).numpy()})
    assert found[:, 0] == pytest.approx([own["value"] for own in model(TEXTS[:3])], rel=1e-4)


def values(data):
    return sorted(float(target) for _, target in content(data))


@pytest.mark.parametrize(
    "written",
    [
        "{:.2f}".format,
        "${:,.2f}".format,
        lambda value: f"{value:,.2f} €".translate(str.maketrans(",.", ".,")),
        "{:.6e}".format,
    ],
)
def test_numbers_as_people_write_them(tmp_path, written):
    path = tiny.write_table(tmp_path / "a.csv", [(text, written(value)) for text, value in ROWS])
    assert values(documents(path)) == sorted(value for _, value in ROWS)


def test_a_comma_that_could_mean_either_is_refused(tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", [(text, f"1,{n:03}") for n, text in enumerate(TEXTS)])
    with pytest.raises(InputError, match="the thousands or the decimals"):
        documents(path).prepare_data()


def test_ratings_stay_classes_unless_asked(tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", [(text, 1 + n % 5) for n, text in enumerate(TEXTS)])
    assert not documents(path).description.classes.scale
    assert documents(path, regression=True).summary["target"]["mean"] == pytest.approx(3, abs=0.2)
    halves = tiny.write_table(tmp_path / "b.csv", [(text, n % 5 / 2) for n, text in enumerate(TEXTS)])
    with pytest.raises(InputError, match=r"--data\.regression true"):
        documents(halves).prepare_data()
    assert len(documents(halves, regression=False).summary["labels"]) == 5


def test_a_target_that_is_no_number_is_a_bad_example(tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", [*ROWS, ("more rain", "NaN")])
    with pytest.raises(InputError, match="line 92: its target 'NaN' is not a number"):
        documents(path).prepare_data()
    assert len(values(documents(path, skip_bad=True))) == len(ROWS)


def test_a_row_of_totals_is_refused_and_an_outlier_is_pointed_out(tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", [*ROWS, ("Total", sum(value for _, value in ROWS))])
    with pytest.raises(InputError, match=r"line 92: its target of .* is the sum of all the others"):
        documents(path).prepare_data()
    path = tiny.write_table(tmp_path / "b.csv", [*ROWS, ("a palace", 1e7)])
    assert "line 92: its target of" in warnings(documents(path))


def test_settings_for_classes_are_refused(configs, tables):
    flags = "-c", configs["documents"], "--data.path", tables["documents"][0], "--model.class_weights=balanced"
    assert "the target is a number" in refusal("data", *flags)
