"""Which numbers of a line may be results."""

import random
import string

import pytest

from suite.trace.reported import in_text, under

RESULTS = {
    "2026-01-30 05:11:32,123 INFO epoch 3: test loss 0.919223": [("test loss", 0.919223)],
    "[Eval][Epoch 1][Avg]CELoss: 1.2345, top1: 0.5000, batch_cost: 0.01234s": [("CELoss", 1.2345), ("top1", 0.5)],
    "eval_loss: 1.09, eval_runtime: 0.0123, eval_samples_per_second: 12.5, epoch: 0.6667": [("eval_loss", 1.09)],
    "Average loss: 0.0312, Accuracy: 17/21 (81%)": [("loss", 0.0312), ("Accuracy", 81)],
    "step 3/3 - acc: 0.8095 - 2.5ms/step": [("acc", 0.8095)],
    "{'mIoU': [0.41, 0.5], 'acc': np.float64(0.8)}": [("mIoU", 0.41), ("mIoU", 0.5), ("acc", 0.8)],
    "val_mse Tensor(shape=[], dtype=float32, place=Place(cpu), stop_gradient=True,\n   1.2e-03)": [("val_mse", 0.0012)],
    "\r\x1b[32m 50%|##  | 1/2 [00:02<00:02, 2.5it/s, val_loss=0.1234]\x1b[0m": [("val_loss", 0.1234)],
    "test accuracy at step 20 is 0.8123\r\n": [("test accuracy", 0.8123)],
    "top-1 81.25% error rate 0.19 (0.4) sentiment_acc=0.7.": [
        ("top-1", 81.25),
        ("error", 0.19),
        ("sentiment_acc", 0.7),
    ],
    "验证集准确率\uff1a0.81\uff0c耗时 0.3 秒": [("验证集准确率", 0.81)],
    "accuracy took 0.52, computed accuracy in 0.5, loss_scale 1024.0, acc steps 2.0, accuracy 0.5s": [],
}
NO_RESULTS = (
    *("took {}", "{}s", "{} ms", "{} it/s", "{} samples/sec", "{}GiB", "ips: {}", "reader_cost: {}", "lr={}"),
    *("learning rate {}", "max_mem_reserved: {} MB", "ETA {}", "epoch {}", "{} samples", "grad_norm {}", "wall {}"),
)


@pytest.mark.parametrize("line", RESULTS)
def test_results_are_read_as_toolkits_print_them(line):
    assert [(each.name, each.value) for each in in_text(line) if each.kind != "other"] == RESULTS[line]


@pytest.mark.parametrize("seed", range(30))
def test_only_the_result_is_read_among_times_rates_and_counts(seed):
    rng = random.Random(seed)
    places, value = rng.randint(1, 9), rng.uniform(0, 100)
    parts = [form.format(f"{rng.uniform(0, 999):.{rng.randint(1, 6)}f}") for form in rng.sample(NO_RESULTS, 5)]
    parts += [f"step {rng.randrange(999)}", "12:30:59.123", "2026.01.30", f"val_acc: {value:.{places}f}"]
    (found,) = in_text(rng.choice([", ", " | ", "; "]).join(rng.sample(parts, len(parts))))
    assert (found.name, found.scope) == ("val_acc", "evaluation")
    assert found.unit == pytest.approx(10**-places) and abs(found.value - value) <= found.unit


@pytest.mark.parametrize("seed", range(10))
def test_no_text_breaks_the_reader_and_no_key_gets_into_a_name(seed):
    rng = random.Random(seed)
    key = "".join(rng.choices(string.ascii_letters + string.digits, k=36))
    noise = "".join(rng.choices(string.printable + "0123456789.e-" * 8, k=9000))
    for line in noise, "9" * 9000, f"{key} accuracy 0.5", f"{key} 0.5", f"token={key[:9]} 0.5":
        assert not any(key[:9] in each.name for each in in_text(line))


def test_a_logged_integer_is_a_count_and_a_text_is_nothing():
    values = 0.5, 3, True, "0.5", None, [1.0, 2.0]
    assert [each.value for value in values for each in under("eval/acc", value)] == [0.5]
