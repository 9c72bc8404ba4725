"""What is done with a stored run, by the version that wrote it and by every later one, from its format's folder."""

from tests.support.commands import ROOT, logged, results, triptych

STORED = ROOT / "tests" / "stored"


def predictions(run):
    found = []
    for examples in sorted(run.glob("examples*")):
        task = examples.stem.partition("-")[2]
        found += triptych("predict", run, examples, "--json", "--device=cpu", *[f"--task={task}"] * bool(task)).objects
    # These two describe an answer's input and its length, and are no part of it.
    return [{name: value for name, value in own.items() if name not in ("path", "truncated")} for own in found]


def resume(run):
    """Trains one more epoch, and gives the loss of each of its steps."""
    before = results(run)["training"]
    triptych("train", "--resume", run, "--trainer.max_epochs", round(before["epochs"]) + 1)
    return [row["train/loss"] for row in logged(run) if "train/loss" in row and row["step"] > before["steps"]]
