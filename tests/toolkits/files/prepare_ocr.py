"""Writes a small text recogniser's config for PaddleOCR, and words for it to read."""

from pathlib import Path

import numpy as np
import yaml
from PIL import Image, ImageDraw

random, lines = np.random.default_rng(0), []
Path("words").mkdir(exist_ok=True)
for number in range(38):
    word = "".join(random.choice(list("abcdefgh"), size=random.integers(2, 6)))
    image = Image.fromarray(random.integers(128, 256, size=(32, 64, 3), dtype=np.uint8))
    ImageDraw.Draw(image).text((4, 10), word, fill="black")
    image.save(f"words/{number}.png")
    lines.append(f"{number}.png\t{word}\n")
Path("words/train.txt").write_text("".join(lines[:32]))
Path("words/test.txt").write_text("".join(lines[32:]))
Path("words/letters.txt").write_text("\n".join("abcdefgh"))


def reader(labels, training):
    transforms = [
        {"DecodeImage": {"img_mode": "BGR", "channel_first": False}},
        *([{"RecAug": None}] if training else []),
        {"CTCLabelEncode": None},
        {"RecResizeImg": {"image_shape": [3, 32, 64]}},
        {"KeepKeys": {"keep_keys": ["image", "label", "length"]}},
    ]
    return {
        "dataset": {
            "name": "SimpleDataSet",
            "data_dir": "words",
            "label_file_list": [labels],
            "transforms": transforms,
        },
        "loader": {"shuffle": training, "drop_last": training, "batch_size_per_card": 4, "num_workers": 1},
    }


config = {
    "Global": {
        "use_gpu": True,
        "epoch_num": 20,
        "log_smooth_window": 5,
        "print_batch_step": 1,
        "save_model_dir": "output",
        "save_epoch_step": 2,
        "eval_batch_step": [0, 500],
        "cal_metric_during_train": True,
        "character_dict_path": "words/letters.txt",
        "max_text_length": 8,
        "use_space_char": False,
    },
    "Optimizer": {"name": "Adam", "lr": {"learning_rate": 0.001}},
    "Architecture": {
        "model_type": "rec",
        "algorithm": "CRNN",
        "Backbone": {"name": "MobileNetV3", "scale": 0.35, "model_name": "small", "small_stride": [1, 2, 2, 2]},
        "Neck": {"name": "SequenceEncoder", "encoder_type": "rnn", "hidden_size": 16},
        "Head": {"name": "CTCHead"},
    },
    "Loss": {"name": "CTCLoss"},
    "PostProcess": {"name": "CTCLabelDecode"},
    "Metric": {"name": "RecMetric", "main_indicator": "acc"},
    "Train": reader("words/train.txt", training=True),
    "Eval": reader("words/test.txt", training=False),
}
Path("rec.yml").write_text(yaml.safe_dump(config))
