"""A script: runs exports in a process that can import neither Triptych nor what only Triptych needs."""

import json
import sys
from pathlib import Path

for name in ("triptych", "llvmlite", "pydantic", "lightning", "jsonargparse", "charset_normalizer", "torchmetrics"):
    sys.modules[name] = None

import torch  # noqa: E402
import transformers as hf  # noqa: E402
from transformers.dynamic_module_utils import check_imports  # noqa: E402

prompts = json.loads(sys.argv[1])
for folder in map(Path, sys.argv[2:]):
    for file in folder.glob("*.py"):  # A download from the hub asks this of every file.
        check_imports(file)
    hf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).save_pretrained(folder / "again")
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "again", trust_remote_code=True)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**batch).logits

    def written(model=model, batch=batch, **options):
        return model.generate(**batch, max_new_tokens=5, **options)[:, batch["input_ids"].shape[1] :].tolist()

    found = {
        "logits": [row[mask.bool()].tolist() for row, mask in zip(logits, batch["attention_mask"], strict=True)],
        "greedy": written(),
        "beams": written(num_beams=3),
        "beams without state": written(num_beams=3, use_cache=False),
    }
    print(json.dumps(found))
