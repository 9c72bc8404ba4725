from triptych.runs.config import parse_config
from triptych.storage.config_files import read_config
from triptych.training.micro_batches import MicroBatches


def task_from(config, *flags):
    """A config's module in evaluation mode, with its DataModule at hand as `data`."""
    parsed = parse_config([read_config(config)], list(map(str, flags)))
    task = parsed.build_module(data := parsed.build_data())
    task.data = data
    task.configure_model()
    return task.eval()


def count_micro_batches(monkeypatch):
    """Makes even a tiny batch worth splitting. The list grows by each batch's number of micro-batches."""
    counts, split = [], MicroBatches.parts

    def counted(*arguments):
        counts.append(len(parts := split(*arguments)))
        return parts

    monkeypatch.setattr(MicroBatches, "tokens_for_a_thread", 2)
    monkeypatch.setattr(MicroBatches, "parts", counted)
    return counts
