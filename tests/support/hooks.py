"""Patching and direct shares the plain way: by hooks on transformers' own models."""

from contextlib import contextmanager

import torch


def first(result):
    return result[0] if isinstance(result, tuple) else result


def input_of(module, run):
    seen = []
    with module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        run()
    return seen[0]


def output_of(module, run):
    seen = []
    with module.register_forward_hook(lambda _module, _inputs, result: seen.append(first(result))):
        run()
    return seen[0]


@contextmanager
def copying(module, source, where, *, before):
    """Puts `source[where]` into the module's input or output."""

    def copied(x):
        x = x.clone()
        x[where] = source[where]
        return x

    def on_output(_module, _inputs, result):
        return (copied(result[0]), *result[1:]) if isinstance(result, tuple) else copied(result)

    def on_input(_module, inputs):
        return copied(inputs[0]), *inputs[1:]

    with module.register_forward_pre_hook(on_input) if before else module.register_forward_hook(on_output):
        yield


@torch.no_grad()
def restored(modules, places, clean, changed, *, before):
    """(modules, places). `clean` and `changed` each run the model, and give the difference of logits."""
    high, low, rows = clean(), changed(), []
    for module in modules:
        source, row = (input_of if before else output_of)(module, clean), []
        for where in places:
            with copying(module, source, where, before=before):
                row.append((changed() - low) / (high - low))
        rows.append(torch.stack(row))
    return torch.stack(rows)


def tokens(count):
    return [(slice(None), place) for place in range(count)]


def heads(count, width):
    return [(..., slice(head * width, (head + 1) * width)) for head in range(count)]


@torch.no_grad()
def gpt2_direct_shares(model, ids, direction):
    """(layers, heads): each head's write at the last token, centred, scaled as the whole stream is, and unembedded."""
    body, rows = model.transformer, []
    deviation = (input_of(body.ln_f, lambda: model(ids))[0, -1].var(correction=0) + body.ln_f.eps).sqrt()
    for block in body.h:
        mixed = input_of(block.attn.c_proj, lambda: model(ids))[0, -1].view(model.config.n_head, -1)
        writes = torch.einsum("hd,hdw->hw", mixed, block.attn.c_proj.weight.view(*mixed.shape, -1))
        rows.append((writes - writes.mean(1, keepdim=True)) / deviation * body.ln_f.weight @ direction)
    return torch.stack(rows)
