"""An export in int8 against the model that it came from, both from text to text through `triptych.load`."""

import json
import shutil
from statistics import fmean
from typing import Any

import sacrebleu
import torch

import triptych
from benchmarks.speed.beam_peers import WARM_UP
from benchmarks.speed.gpt2_peer import NEW_TOKENS, PROMPTS
from benchmarks.speed.job import Job, measurement
from benchmarks.speed.machine import timed
from triptych import cli

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepare_translator(job: Job) -> dict[str, Any]:
    return _prepare_trained(job, "ctranslate2", str(job.config.with_name("beam_search.yaml")), "beam_search")


def prepare_classifier(job: Job) -> dict[str, Any]:
    return _prepare_trained(job, "onnx", "finetune-documents.yaml", job.name)


def prepare_language_model(job: Job) -> dict[str, Any]:
    (prompts := job.folder / "prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    return _export(job, LANGUAGE_MODEL, "ctranslate2", {"inputs": PROMPTS}, f"--compare_on={prompts}")


def _prepare_trained(job: Job, engine: str, config: str, owner: str) -> dict[str, Any]:
    """The run lies in the folder of the benchmark `owner`, and is trained once."""
    from triptych.runs.evaluation_data import EvaluationData
    from triptych.storage.run_folder import RunFolder

    run = job.folder.with_name(owner) / "run"
    if not RunFolder(run).results.is_file():
        cli.main(
            ["train", "-c", config, f"--run_dir={run}", *job.flags, "--trainer.devices=1", "--wandb.mode=disabled"]
        )
    examples = list(EvaluationData(RunFolder(run), triptych.load(run, "cpu"), []).examples())
    test = {"inputs": [example.input for example in examples], "targets": [example.target for example in examples]}
    return _export(job, str(run), engine, test)


def _export(job: Job, model: str, engine: str, test: dict[str, Any], *flags: str) -> dict[str, Any]:
    shutil.rmtree(job.folder / "export", ignore_errors=True)
    cli.main(["export", model, str(job.folder / "export"), f"--format={engine}", "--int8", *flags])
    (job.folder / "test.json").write_text(json.dumps(test | {"original": model}), encoding="utf-8")
    return {"device": "cpu", "threads": torch.get_num_threads(), "best": {}}


def exported(job: Job) -> dict[str, Any]:
    return _run(job, job.folder / "export")


def original(job: Job) -> dict[str, Any]:
    return _run(job)


def _run(job: Job, folder: Any = None) -> dict[str, Any]:
    test = json.loads((job.folder / "test.json").read_bytes())
    model, inputs = triptych.load(folder or test["original"], "cpu"), test["inputs"]
    is_writer = model.task == "language_model"
    options = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "batch_size": 1} if is_writer else {}
    model(inputs[:WARM_UP], **options | ({"max_new_tokens": 4} if is_writer else {}))
    results, seconds = timed("cpu", lambda: model(inputs, **options))
    outputs = [model.result_cells(result)[0] for result in results]
    if is_writer:
        return measurement(sum(map(len, model.tokenizer.encode(outputs))), 0, seconds, outputs=outputs)
    if model.task == "translation":
        score = f"{sacrebleu.corpus_bleu(outputs, [test['targets']]).score:.2f} BLEU"
    else:
        score = f"{fmean([label] == target for label, target in zip(outputs, test['targets'], strict=True)):.2%}"
    return measurement(len(inputs), 0, seconds, outputs=outputs, score=score)
