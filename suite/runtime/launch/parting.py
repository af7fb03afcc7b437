"""The collective at which ranks part, from each one's last calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from suite.checks.common import numbered
from suite.trace import collective_calls
from suite.trace.collective_calls import BACKWARD, CollectiveCall

UNEVEN = "all_to_all", "scatter", "gather"
"""Each rank may give these a tensor of another size."""
Meeting = dict[int, CollectiveCall | None]
"""By rank, the calls that meet. None for a rank that has not come."""


def describe(calls: dict[int, list[CollectiveCall]], whereabouts: dict[int, str] | None) -> str:
    """Empty if the calls agree. That a rank made none counts only with `whereabouts`, which says what it did."""
    partings = list(_partings(calls))
    found, disputes = [each for each, _ in partings], [each for each, disputed in partings if disputed]
    if not disputes and not (found and whereabouts is not None):
        return ""
    # Ranks that wait for one that is itself waiting, in another group, only suffer from it.
    waiting = {rank for each in found for rank, call in each.items() if call}
    meeting = min(disputes or found, key=lambda each: (not _absent(each) - waiting, _made(each)[0].order))
    sides: dict[str, list[int]] = defaultdict(list)
    for rank, call in sorted(meeting.items(), key=lambda item: item[1] is None):
        last = f", after {_words(calls[rank][-1])}" if calls[rank] else ""
        sides[_words(call) if call else f"none{(whereabouts or {}).get(rank, '')}{last}"].append(rank)
    said = [f"{numbered(ranks)} {'calls' if len(ranks) == 1 else 'call'} {words}" for words, ranks in sides.items()]
    among = f" of {numbered(sorted(meeting))}" if len(meeting) < len(calls) else ""
    return f"The ranks part at a collective{among}: {said[0]}, while {', and '.join(said[1:])}"


def _partings(calls: dict[int, list[CollectiveCall]]) -> Iterator[tuple[Meeting, bool]]:
    """For each group, its first meeting that fails, and whether by calls that differ rather than by an absence."""
    groups: dict[tuple[int, str], dict[int, Meeting]] = defaultdict(lambda: defaultdict(dict))
    for rank, own in calls.items():
        for call in own:
            groups[call.group, call.members][call.number][rank] = call
    for (_, members), meetings in groups.items():
        ranks = [rank for rank in collective_calls.ranks(members) if rank in calls]
        # Older calls have been overwritten, and on each rank from another one on.
        known = all(not calls[rank] or calls[rank][0].order == 0 for rank in ranks)
        for number in sorted(meetings):
            meeting = dict.fromkeys(ranks) | meetings[number]
            known = known or not _absent(meeting)
            if known and (_absent(meeting) or _disagree(meeting)):
                disputed = _disagree(meeting)
                while _shifted(meetings.get(number - 1, {}), meeting):
                    number, meeting = number - 1, meetings[number - 1]
                yield meeting, disputed
                break


def _made(meeting: Meeting) -> list[CollectiveCall]:
    return [call for call in meeting.values() if call]


def _absent(meeting: Meeting) -> set[int]:
    return {rank for rank, call in meeting.items() if call is None}


def _disagree(meeting: Meeting) -> bool:
    kinds = {(each.operation.replace("recv", "send"), each.operation in UNEVEN or each.size) for each in _made(meeting)}
    return len(kinds) > 1 or len({each.dtype for each in _made(meeting)}) > 1


def _shifted(before: Meeting, meeting: Meeting) -> bool:
    """One extra call of the same size goes through, and puts every later one of its rank a place behind."""
    earlier = {each.line for each in _made(before) if each.group >= 0}
    return len(earlier) > 1 and any(each.line in earlier for each in _made(meeting))


def _words(call: CollectiveCall) -> str:
    what = f" of {call.size:,} {call.dtype}" if call.dtype else ""
    waits = ", which exchanges gradients," if call.operation == BACKWARD else ""
    return f"{call.operation}{what}{waits} at {call.line or 'an unknown line'}"
