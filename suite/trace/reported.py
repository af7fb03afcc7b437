"""The numbers that a script reports, and what their names and the text around them say of each.

Whatever is plainly no result, such as a time, a learning rate or a count, is dropped here. Of the text, only the words
that name a number are kept.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

LONGEST_LINE, LONGEST_WORD, NAMING_WORDS = 4000, 32, 3


def _any_of(words: str) -> re.Pattern[str]:
    """Finds one among the parts of a name, which `_parts` has set apart."""
    return re.compile(rf"(?<![a-z])({'|'.join(words.split())})(?![a-z])")


MEASURE = _any_of(
    r"(val|test)?acc(uracy)? top\d* f1 f\sscore r2 m?ap\d* ar m?iou dice auc auroc precision recall score metric kappa "
    "err(or)? r?mse mae s?mape ppl perplexity bpc bpb bleu rouge meteor cider wer cer em exact hmean psnr ssim fid "
    "ndcg mrr hit pearson spearman corr mcc 准确率 正确率 精度 召回率 错误率"
)
LOSS = _any_of("[a-z]*loss nll ce 损失")
EVALUATION = _any_of("val valid(ation)? eval(uation|uate|uating)? test(ing)? dev held(out)? holdout 验证 测试 评估")
TRAINING = _any_of("train(ing)? trn tr 训练")
PARTIAL = _any_of("local shard own partial rank worker card gpu proc(ess)? replica")
BEST = _any_of("best lowest highest")
NO_RESULT = _any_of(
    "[a-z]*time took taken spent in after elapsed duration latency wall dt eta secs? seconds? ms min(ute)?s hours? "
    "speed throughput ips [sqtf]ps mfu [gt]?flops? mem(ory)? rss [kmg]i?b lr learning scale scaling weight coef "
    "threshold factor patience batch(es)? steps? iters? running num count size progress pid "
    "passw[a-z]* secret key 耗时 时间 用时 学习率"
)
"""Not even beside a measure's name, as in `loss scale` or `accuracy took`."""
UNLIKELY = _any_of(
    "cost rate per epochs? samples? images? tokens? seen total params? parameters norm grad momentum decay warmup "
    "version python paddle cuda seed perf util load usage done finished complete[d]? token"
)
"""No result, unless a measure is named too, as in `error rate`."""
FILLERS = "is", "was", "of", "the"
UNIT = re.compile(r"\s?([mµun]?s|secs?|seconds?|min(ute)?s?|h|hours?|[KMG]i?B|秒|[a-z]*/s(ec)?|s/[a-z]+)\b(?![\w/:=])")
NOISE = re.compile(
    r"\x1b\[[\d;?]*[A-Za-z] | Tensor\(shape=[^)]*\),\s*stop_gradient=\w+,\s* | (np\.)?float\d*(?=\() | array(?=\()"
    r"| dtype=\w+ | (?<![\w.])\d+((:\d+)+([.,]\d+)? | ([./-]\d+){2,})(?![\w.]) | (?i:token|key|secret)\s*[=:]\s*\S+",
    re.VERBOSE,
)
"""Colours, what Paddle and NumPy print around a number, dates and times of day."""
BAR = re.compile(r"\d+%\|[^|]*\||\d+/\d+ \[[=>. ]*\]")
TOKEN = re.compile(
    r"(?P<number>(?<![\w.])-?(nan|inf)\b"
    r"| (?<![A-Za-z\d.])-?\d+(?P<point>\.\d+)?(?P<power>[eE][-+]?\d{1,3})?(?![\d.]\d))"
    r"| (?P<word>[A-Za-z_](?:[A-Za-z\d_@/]|[-.](?=[A-Za-z])|(?<=top)-|(?<=@0)\.)* | [\u4e00-\u9fff]+) | [,;|\uff0c]",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Reported:
    name: str
    value: float
    unit: float = 0.0
    """Of its last digit, if it was printed."""
    kind: Literal["measure", "loss", "other"] = "other"
    """What its name calls it. Accuracy is a measure."""
    scope: Literal["evaluation", "training", "heading", ""] = ""
    """Which of the two its name speaks of. Or else its source, or an earlier word, speaks of an evaluation."""
    partial: Literal["named", "likely", ""] = ""
    """It may be meant to cover only its own rank's samples: its name says so, or its line or its source suggests it."""
    drawn: bool = False
    """It stands in a progress bar."""
    line: str = ""
    """The file and line that reported it."""


def _parts(text: str) -> str:
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Za-z]{2})(?=\d)", " ", text).lower()


def _named(words: list[str], value: float) -> Reported | None:
    parts = _parts(" ".join(words))
    kind: Any = "loss" if LOSS.search(parts) else "measure" if MEASURE.search(parts) else "other"
    if NO_RESULT.search(parts) or (kind == "other" and UNLIKELY.search(parts)):
        return None
    # Any other word might be a secret. So might a long one, or one with many digits.
    safe = [word for word in words if len(word) <= LONGEST_WORD and sum(map(str.isdigit, word)) <= NAMING_WORDS]
    known = MEASURE, LOSS, EVALUATION, TRAINING, PARTIAL, BEST
    name = [word for word in safe if any(each.search(_parts(word)) for each in known)]
    name += [word for word in words[-1:] if kind == "other" and word in safe and word not in name and _is_plain(word)]
    scope: Any = "training" if TRAINING.search(parts) else "evaluation" if EVALUATION.search(parts) else ""
    return Reported(" ".join(name), value, 0.0, kind, scope, "named" if PARTIAL.search(parts) else "")


def _is_plain(word: str) -> bool:
    return not any(map(str.isdigit, word))


def is_best(number: Reported) -> bool:
    """Whether it goes back to earlier evaluations."""
    return bool(BEST.search(_parts(number.name)))


def under(name: str, value: Any) -> Iterator[Reported]:
    """A number that is logged or saved under a name. An integer is a count."""
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, numbers.Integral | str):
            words = [each["word"] for each in TOKEN.finditer(name[:LONGEST_LINE]) if each["word"]]
            yield from filter(None, [_named(words, float(value))])


def in_text(text: str) -> Iterator[Reported]:
    for line in NOISE.sub(" ", text[:LONGEST_LINE]).splitlines():
        drawn = bool(BAR.search(line) or re.search("\r(?!\n)", text))
        likely: Any = "likely" if drawn or PARTIAL.search(_parts(line)) else ""
        for number in _in_line(BAR.sub(",", line)):
            yield replace(number, partial=number.partial or likely, drawn=drawn)


def _in_line(line: str) -> Iterator[Reported]:
    """A number goes by the last few words before it or, with none, by a measure that still awaits its value."""
    words: list[str] = []
    awaiting: list[str] = []
    evaluating = False
    for token in TOKEN.finditer(line):
        if word := token["word"]:
            words += [word] if word.lower() not in FILLERS else []
            evaluating = not TRAINING.search(_parts(word)) and bool(evaluating or EVALUATION.search(_parts(word)))
            continue
        given, words, listed = words, [], line.count("[", 0, token.start()) > line.count("]", 0, token.start())
        if not token["number"]:
            awaiting = awaiting if listed else []
            continue
        value, name, rest = float(token["number"]), given[-NAMING_WORDS:] or awaiting, line[token.end() :]
        found, fraction = _named(name, value), token["point"] or token["power"] or not math.isfinite(value)
        if not (fraction or (rest.startswith("%") and found and found.kind != "other")):
            awaiting = _measure_among(given or awaiting)  # as in `accuracy after epoch 3: 0.8`
            continue
        awaiting, after = _measure_among(name) if listed else [], re.match(r"\s*([A-Za-z]+)", rest)
        if found and not UNIT.match(rest) and (name or not after or _named([after[1]], 0)):
            places = len(token["point"] or ".") - 1 - int((token["power"] or "e0")[1:])
            unit, scope = 10.0 ** -max(min(places, 300), -300), found.scope or ("heading" if evaluating else "")
            yield replace(found, unit=unit, scope=scope)


def _measure_among(words: list[str]) -> list[str]:
    ends = [at + 1 for at, word in enumerate(words) if MEASURE.search(_parts(word)) or LOSS.search(_parts(word))]
    return words[: ends[-1]][-NAMING_WORDS:] if ends else []
