from statistics import median
from typing import Any

from benchmarks.speed import start_up
from benchmarks.speed.suite import Benchmark

_COLUMNS = ["benchmark", "contender", "speed", "Triptych's lead", "spread", "peak MB", "of matmul rate", "same outputs"]


def standing(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], matmul_rate: float | None) -> dict[str, Any]:
    """A contender's figures. A ratio is Triptych's speed over the contender's in the same round."""
    found = {
        "speed": median(map(_speed, theirs)),
        **_lead(ours, theirs),
        "megabytes": max(run["megabytes"] for run in theirs),
    }
    if matmul_rate:
        found["matmul_share"] = median(run["flops"] / run["seconds"] for run in theirs) / matmul_rate
    if "score" in theirs[0]:
        found["score"] = theirs[0]["score"]
    if "outputs" in ours[0]:
        pairs = list(zip(ours[0]["outputs"], theirs[0]["outputs"], strict=True))
        found["same_outputs"] = sum(our == their for our, their in pairs) / len(pairs)
    return found


def _lead(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> dict[str, Any]:
    ratios = [_speed(our) / _speed(their) for our, their in zip(ours, theirs, strict=True)]
    return {"ratio": median(ratios), "spread": [min(ratios), max(ratios)]}


def summarise(benchmark: Benchmark, facts: dict[str, Any], runs: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    contenders = {name: standing(runs["triptych"], theirs, facts.get("matmul_rate")) for name, theirs in runs.items()}
    return {
        **{key: list(contenders.values())[1][key] for key in ("ratio", "spread")},
        "peer": benchmark.peer,
        "unit": benchmark.unit,
        **{key: value for key, value in facts.items() if key != "megabytes"},
        "contenders": contenders,
    }


def summarise_compiled(benchmark: Benchmark, facts: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
    """The ratio is Triptych's lead when both sides are compiled."""
    runs, first = found["runs"], found["first_pass"]
    gains = {
        side: _lead(runs[f"{side}, compiled"], runs[side]) | {"seconds": first[f"{side}, compiled"] - first[side]}
        for side in ("triptych", "peer")
    }
    lead = _lead(runs["triptych, compiled"], runs["peer, compiled"])
    return lead | {"peer": benchmark.peer, "best": facts["best"], "compiled": gains}


def tables(results: dict[str, dict[str, Any]]) -> str:
    if all("compiled" in result for result in results.values()):
        return _markdown(_compiled_rows(results))
    beside_peers = {name: result for name, result in results.items() if "matmul_rate" in result}
    exports = {name: result for name, result in results.items() if "the original" in result.get("contenders", ())}
    parts = [_peers_table(beside_peers)] if beside_peers else []
    parts += [_markdown(_export_rows(exports))] if exports else []
    parts += [_markdown(start_up.rows(results[start_up.NAME]))] if start_up.NAME in results else []
    return "\n\n".join(parts)


def _markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _compiled_rows(results: dict[str, dict[str, Any]]) -> list[list[str]]:
    rows = [["benchmark", "Triptych's gain", "the peer's gain", "lead with both compiled", "seconds to compile"]]
    for name, result in results.items():
        sides = result["compiled"].values()
        ratios = ["{:.2f}× ({:.2f} to {:.2f})".format(found["ratio"], *found["spread"]) for found in (*sides, result)]
        rows.append([f"`{name}`", *ratios, " and ".join(f"{side['seconds']:.0f}" for side in sides)])
    return rows


def _export_rows(results: dict[str, dict[str, Any]]) -> list[list[str]]:
    rows = [["benchmark", "engine", "speed", "original's", "lead", "spread", "score", "original's", "same outputs"]]
    for name, result in results.items():
        sides = result["contenders"].values()
        speeds = [f"{side['speed']:,.0f} {result['unit']}/s" for side in sides]
        lead = f"{result['ratio']:.2f}×", "{:.2f} to {:.2f}".format(*result["spread"])
        same = f"{result['contenders']['the original']['same_outputs']:.1%}"
        rows.append([f"`{name}`", result["peer"], *speeds, *lead, *(side.get("score", "") for side in sides), same])
    return rows


def _peers_table(results: dict[str, dict[str, Any]]) -> str:
    rows, notes = [_COLUMNS], []
    for name, result in results.items():
        for contender, found in result["contenders"].items():
            is_ours = contender == "triptych"
            rows.append(
                [
                    f"`{name}`" if is_ours else "",
                    "Triptych" if is_ours else contender,
                    f"{found['speed']:,.{0 if found['speed'] >= 100 else 1}f} {result['unit']}/s",
                    "" if is_ours else f"{found['ratio']:.2f}×",
                    "" if is_ours else "{:.2f} to {:.2f}".format(*found["spread"]),
                    f"{found['megabytes']:,.0f}",
                    f"{found['matmul_share']:.0%}",
                    f"{found['same_outputs']:.1%}" if "same_outputs" in found and not is_ours else "",
                ]
            )
        best = ", ".join(f"{key} {value}" for key, value in result["best"].items())
        notes.append(
            f"- `{name}`: {result['peer']}, best with {best}. "
            f"{result['device']}, {result['threads']} threads, "
            f"{result['matmul_rate'] / 1e9:,.0f} GFLOP/s in {result['precision']}."
        )
    return "\n".join([_markdown(rows), "", *notes])


def _speed(run: dict[str, Any]) -> float:
    return run["units"] / run["seconds"]
