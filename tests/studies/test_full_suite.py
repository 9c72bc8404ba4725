"""The full suite's public data sets, on small copies in the hub's layout."""

import json

import datasets
import pytest

from tests.support import tiny
from tests.support.reading import content
from triptych.errors import InputError
from triptych.runs.config import parse_config
from triptych.studies.suite import Suite


def data_of(task, folder, subset, splits, *flags):
    for name, rows in splits.items():
        datasets.Dataset.from_list(rows).to_parquet(folder / f"{name}-00000-of-00001.parquet")
    files = [{"split": name, "path": f"{name}-*"} for name in splits]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': subset, 'data_files': files}])}\n---\n"
    )
    return parse_config(Suite.read("full").layers(task, False), [f"--data.path={folder}", *flags]).build_data()


def test_multinli_is_read_as_pairs_and_tested_on_the_matched_set(tmp_path):
    rows = [
        {"promptID": i // 3, "premise": f"premise {i // 3}", "hypothesis": text, "genre": "fiction", "label": i % 3}
        for i, (text, _) in enumerate(tiny.documents())
    ]
    splits = {"train": rows[:60], "validation_matched": rows[60:75], "validation_mismatched": rows[75:]}
    data = data_of("documents", tmp_path, "default", splits)
    for split, own in zip(("train", "test", "validation"), splits.values(), strict=True):
        assert content(data, split) == sorted((f"{r['premise']}\t{r['hypothesis']}", str(r["label"])) for r in own)
    assert data.description.pair_column == "hypothesis"
    with pytest.raises(InputError, match="has the splits 'train', 'validation_matched'"):
        _ = data_of("documents", tmp_path, "default", splits, "--data.test_split=matched").summary


@pytest.mark.parametrize("flags", [[], ["--data.rows_are_lines=null"]])
def test_wikitext_is_read_as_running_text(tmp_path, flags):
    lines = ["", " = Title = \n", "", *(f" {text} . \n" for text, _ in tiny.documents())]
    splits = {name: [{"text": line} for line in lines] for name in ("train", "validation", "test")}
    data = data_of("language_model", tmp_path, "wikitext-103-raw-v1", splits, *flags)
    passages = list(data.examples(data.corpus.splits["test"]))
    assert "".join(passage.input for passage in passages) == "".join(line or "\n" for line in lines).strip()
    assert [passage.target for passage in passages].count("starts") == 1
