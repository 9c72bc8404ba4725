"""Triptych's side of the decoding benchmarks, from text to text through `triptych.load`."""

import importlib.util
import json
from typing import Any

import torch

import triptych
from benchmarks.speed import beam_peers, gpt2_peer
from benchmarks.speed.job import Job
from benchmarks.speed.machine import timed
from benchmarks.speed.marian import END, to_marian, write_ctranslate2


def prepare_beam_search(job: Job) -> dict[str, Any]:
    from benchmarks.speed.training import build_task, shape_of
    from triptych import cli

    run = job.folder / "run"
    cli.main(["train", "--config", str(job.config), "--run_dir", str(run), *job.flags, "--trainer.devices=1"])
    translator, data = triptych.load(run, "cpu"), build_task(job)[1]
    shape, rows = shape_of(translator.config, translator), data.corpus.splits["test"]
    marian = to_marian(translator.network.state_dict(), shape)
    batch = data.collate(rows[:100])
    with torch.no_grad():
        theirs = marian(batch["source"], batch["source"] != 0, decoder_input_ids=batch["target"]).logits
        torch.testing.assert_close(translator.network(batch["source"], batch["target"]), theirs, atol=1e-3, rtol=0)
    marian.save_pretrained(job.folder / "marian")
    if importlib.util.find_spec("ctranslate2"):
        write_ctranslate2(marian, job.folder / "ctranslate2")
    texts = [example.input for example in data.examples(rows)]
    test = {"shape": shape, "texts": texts, "sources": [[*ids, END] for ids in translator.encode(texts)]}
    (job.folder / "test.json").write_text(json.dumps(test), encoding="utf-8")
    bleu = json.loads((run / "results.json").read_bytes())["metrics"]["test/bleu"]
    return beam_peers.find_best(job) | {"bleu": bleu}


def beam_search(job: Job) -> dict[str, Any]:
    translator, test = triptych.load(job.folder / "run", job.device), beam_peers.read_test(job)
    translator(test["texts"][: beam_peers.WARM_UP], beam_size=beam_peers.BEAM)
    found, seconds = timed(job.device, lambda: translator(test["texts"], beam_size=beam_peers.BEAM))
    texts = [result["translation"] for result in found]
    return beam_peers.measured(job, translator.tokenizer.encode(texts), seconds) | {"outputs": texts}


def gpt2_generation(job: Job) -> dict[str, Any]:
    model = triptych.load(gpt2_peer.MODEL, job.device)
    return gpt2_peer.generate(
        job,
        lambda prompt, count: model([prompt], max_new_tokens=count)[0]["continuation"],
        lambda text: model.tokenizer.encode([text])[0],
    )
