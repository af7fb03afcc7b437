"""Which step a resumed script has gone back to, and what it has failed to restore."""

from __future__ import annotations

from suite.schema.record import Effect, Note, Resumed

Digests = dict[tuple[str, str], str]
"""By kind and name."""
RARELY_RESTORED = {
    "buffer": "its buffers",
    "random state": "its random state",
    "place in the data": "its place in the data",
}
MOST_LISTED = 20


def compare(
    unbroken: dict[int, list[Digests]], resumed: list[Digests], saved_before: int | None
) -> tuple[Resumed, list[Note]]:
    """Digests are by rank, and for the unbroken run by step too. `saved_before` is the step after its last save."""

    def differences(step: int) -> list[tuple[int, int, str, str]]:
        found = []
        for rank, (then, now) in enumerate(zip(unbroken[step], resumed, strict=True)):
            # At its very end, the unbroken run may have had no rate, and no batch, left to show.
            wanted = [key for key in then | now if key in then or key[0] == "weight"]
            found += [(step, rank, *key) for key in wanted if then.get(key) != now.get(key)]
        return found

    by_step = {step: differences(step) for step in unbroken if step > 0}
    matching = [step for step, found in by_step.items() if not any(each[2] == "weight" for each in found)]
    step = min(matching, key=lambda each: len(by_step[each])) if matching else saved_before or max(by_step)
    order = {"weight": 0, "learning rate": 2}
    lost = sorted((each for each in by_step[step] if each[2] not in RARELY_RESTORED), key=lambda d: order.get(d[2], 1))
    spared = [words for kind, words in RARELY_RESTORED.items() if any(each[2] == kind for each in by_step[step])]
    notes = [Note(Effect.REMARK, f"The resumed script does not restore {', nor '.join(spared)}.")] if spared else []
    return Resumed(step, lost[:MOST_LISTED], on_loading=True), [] if lost else notes
