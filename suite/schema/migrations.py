"""Files of older formats, turned into the next. Each function is named for the format that it gives."""

from __future__ import annotations

from typing import Any

Content = dict[str, Any]
REPLAYED = ["loss", "gradients", "buffers"]
FORMAT = 4
"""Of the records and baselines that this release writes."""


def baseline_2(content: Content) -> Content:
    trace = content.get("trace", {})
    return content | {"trace": trace | {"all_kinds": False}} if isinstance(trace, dict) else content


def record_2(record: Content) -> Content:
    """Format 1 had three fixed mesh axes, one `promise` for all that inspection found, and remarks by a free key."""
    degrees, promise = dict(record["case"]["mesh"]), record["promise"]
    micro_batches = degrees.pop("micro_batches")
    case = record["case"] | {"mesh": {"axes": degrees}, "micro_batches": micro_batches}
    notes = [note for key, text in record.get("remarks", {}).items() for note in _notes(key, text)]
    if promise["reference"] == "observed":
        notes.append({"effect": "lacks", "text": "a script cannot be replayed by the reference", "checks": REPLAYED})

    def positioned(rank: Content) -> Content:
        along = {axis: index for axis, index in rank["place"].items() if degrees[axis] > 1}
        return rank | {"position": {"shard": rank["place"]["dp"], "coordinates": along}}

    return baseline_2(record) | {
        "case": case,
        "setup": _setup(promise),
        "notes": notes,
        "ranks": list(map(positioned, record["ranks"])),
        "reruns": [list(map(positioned, ranks)) for ranks in record.get("reruns", [])],
        "comparisons": [each | {"rounding": each.get("twin", 0.0)} for each in record.get("comparisons", [])],
    }


def any_3(content: Content) -> Content:
    """Format 3 can hold folded digests, which an older reader would take for a change. Format 2 has none."""
    return content | {"lighter_by": 0}


def _lighter(content: Content) -> Content:
    """Format 3's ranks put off part of Paddle's import, which took 20 to 38 MiB off their resident size."""
    return {"lighter_by": 38 * 2**20 if content["settings"].get("device") == "cpu" else 0} | content


def baseline_4(content: Content) -> Content:
    """A baseline does not say whether it is a script's. Of users' files, only a script has no perturbed runs."""
    script = "model.file" in content["settings"] and not content.get("trace", {}).get("loss_envelope")
    return _lighter(content) | {"trace": _trace_4(content.get("trace", {}), content.get("inputs", {}), script)}


def _trace_4(trace: Content, inputs: dict[Any, Any], script: bool) -> Content:
    """Format 3 left a script's learning rates out of its digests, so those equal no later one.

    Format 1 digested data in its own way, summarised no buffer, and turned dropout off wherever the ranks' masks
    are now recorded.
    """
    first = not trace.get("all_kinds", True)
    hashing = ("folded" if trace.get("folded") else "whole") + (", without learning rates" if script else "")
    masks = "off" if first and not script else "seeded"
    unwatched = ["buffer"] if first else []
    return trace | {"inputs": {} if first else inputs, "hashing": hashing, "masks": masks, "unwatched": unwatched}


def record_4(record: Content) -> Content:
    """Format 3 had seven effects of a note, and other names for two of a setup's fields."""
    setup = record["setup"]
    reference, traits = setup.get("reference", {}), setup.get("traits", {})
    setup = setup | {
        "reference": reference | {"perturbs": reference.get("twins", True)},
        "traits": traits | {"script": traits.get("exchanges_unaided", False)},
    }
    notes = [new for note in record.get("notes", []) for new in _with_three_effects(note, record)]
    inputs = {number: [step["inputs"][:8] for step in rank["steps"]] for number, rank in enumerate(record["ranks"])}
    trace = _trace_4(record.get("trace", {}), inputs, setup["traits"]["script"])
    wider = {"comparisons": record.get("in_float64", [])}
    return _lighter(record) | {"setup": setup, "notes": notes, "trace": trace, "wider": wider}


def with_result(record: Content, result: Content) -> Content:
    """Up to format 3, only a run's result said what it wrote, and why it exited 3 if its findings did not."""
    verdict, case = result["verdict"], record["case"]
    reason, found = verdict["reason"] if verdict["status"] == "error" else "", {"written": verdict.get("written", [])}
    for finding in verdict["findings"]:
        if (finding["check"], finding["status"]) == ("drift", "skipped") and finding.get("brief"):
            found["absence"] = {"why": finding["message"], "new": finding["brief"] == "new"}
    if reason.startswith("Not compared: "):
        found["other_absence"] = {"why": reason.removeprefix("Not compared: ")}
    elif reason.startswith("A baseline is required"):
        found["case"] = case | {"baseline": case["baseline"] | {"missing": "error"}}
    elif " is inconclusive: " not in reason:
        found["stopped"] = reason
    return record | found


def _with_three_effects(note: Content, record: Content) -> list[Content]:
    """`waives` and `excuses` held only where the run and the reference differed. That is taken at float32's limit."""
    effect = note["effect"]
    if effect in ("waives", "excuses"):
        measured = (each for each in record.get("comparisons", []) if each["check"] in note["checks"])
        beyond = [each for each in measured if not each["distance"] <= max(1e-5 * each["norm"], each.get("noise") or 0)]
        return [note | {"effect": "unverified"}] if beyond or "replicas" in note["checks"] else []
    skipped = "unverified" if {"resume", "update", "gradients"} & {*note.get("checks", ())} else "does not apply"
    effects = {"skips": skipped, "lacks": "does not apply", "blocks": "unverified", "interrupts": "unverified"}
    return [note | {"effect": effects.get(effect, "remark")}]


def _setup(promise: Content) -> Content:
    script = promise["reference"] == "observed"

    def kept(*keys: str) -> Content:
        return {key: promise[key] for key in keys if key in promise}

    return {
        "reference": {"mode": "per_shard" if script else promise["reference"], "twins": not script, **kept("dropout")},
        "arithmetic": {"same": promise["same_arithmetic"], **kept("wire", "float32_scalars")},
        "traits": {"exchanges_unaided": script, **kept("shared_buffers", "evaluates", "batch_size")},
        **kept("shims", "notes"),
    }


def _notes(key: str, text: str) -> list[Content]:
    if key == "collective":
        text = f"the model calls {text}, which a per-shard reference cannot repeat: set verify.reference=global_batch"
        effects = {"blocks": ["gradients"], "excuses": [*REPLAYED, "inference"]}
    elif key == "random":
        effects = {"excuses": [*REPLAYED, "inference"]}
    elif key.startswith("cause of "):
        effects = {"explains": [key.removeprefix("cause of ")]}
    else:
        effects = {"skips": [key]}
    return [{"effect": effect, "text": text, "checks": checks} for effect, checks in effects.items()]
