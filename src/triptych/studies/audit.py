"""Checks that finished runs match their plan, since a run reads its data and finds its device only when it starts."""

from collections.abc import Mapping, Sequence

from triptych.registry import code_in
from triptych.studies.arms import Trial
from triptych.studies.process import why_on_cpu


def departures(trials: Sequence[Trial]) -> dict[str, str]:
    """Maps the name of each finished run that cannot be compared with the others to the reason."""
    found = {}
    for trial in trials:
        if not (results := trial.folder.read_results()):
            continue
        fingerprint, code = results["data"]["fingerprint"], results.get("code", {})
        parts = [part for part, planned in trial.fingerprint.items() if fingerprint.get(part) != planned]
        changed = [f"the data (in {', '.join(parts)})"] * bool(parts)
        for key, planned in code_in(trial.settings).items():
            if key in code and code[key]["sha256"] != planned.sha256:
                changed.append(f"the source of {key}")
            elif (then := code.get(key, {}).get("imports_sha256")) and then != planned.imports_sha256():
                changed.append(f"a file that the source of {key} imports")
        if changed:
            found[trial.name] = (
                f"After the study was planned, {' and '.join(changed)} changed, so this run is left out. Undo the "
                f"change, delete {trial.folder.path} and repeat the command, or choose another --run_dir."
            )
    return found


def device_notes(finished: Mapping[str, Sequence[Trial]]) -> dict[str, list[str]]:
    """Maps each variant to what a reader must know about the devices of one config's finished runs."""
    variants = {trial.name: variant for variant, trials in finished.items() for trial in trials}
    runs = [(trial, trial.folder.read_results()["training"]) for trials in finished.values() for trial in trials]
    # Unless it is set, the precision follows the device's generation.
    precisions = {facts.get("precision") for trial, facts in runs if not trial.settings["trainer"]["precision"]}
    is_mixed = len({facts.get("accelerator") for _, facts in runs}) > 1 or len(precisions) > 1
    seeds: dict[tuple[str, str], list[str]] = {}
    for trial, facts in runs:
        notes = []
        if cause := why_on_cpu(trial.folder.path):
            notes.append(f"fell back to the CPU. {cause}")
        if is_mixed:
            kind = f"{facts.get('accelerator')} in {facts.get('precision')}"
            notes.append(f"trained on {kind}, and other runs on another kind of device, which may move the scores.")
        for note in notes:
            seeds.setdefault((variants[trial.name], note), []).append(str(trial.seed))
    found: dict[str, list[str]] = {}
    for (variant, note), numbers in seeds.items():
        found.setdefault(variant, []).append(f"seed{'s' * (len(numbers) > 1)} {', '.join(numbers)} {note}")
    return found
