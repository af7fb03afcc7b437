"""PaddleSeg's stock training loop, on the images that train.txt lists. `--fault` plants a mistake in the toolkit."""

import argparse
import functools
import importlib

import paddle
from paddle import nn
from paddleseg import datasets, transforms
from paddleseg.models import layers

parser = argparse.ArgumentParser()
parser.add_argument("--fault", choices=["divided_twice", "unsharded", "empty_checkpoint", "stale_average"])
parser.add_argument("--resume")
parser.add_argument("--no-average", action="store_true")
args = parser.parse_args()
loop = importlib.import_module("paddleseg.core.train")
paddle.seed(0)

if args.fault == "divided_twice":
    compute, ranks = loop.loss_computation, paddle.distributed.get_world_size()
    loop.loss_computation = lambda **given: [each / ranks for each in compute(**given)]
elif args.fault == "unsharded":
    paddle.io.DistributedBatchSampler = functools.partial(paddle.io.DistributedBatchSampler, num_replicas=1, rank=0)
elif args.fault == "empty_checkpoint":
    paddle.optimizer.Momentum.state_dict = lambda optimizer: {"LR_Scheduler": optimizer._learning_rate.state_dict()}
elif args.fault == "stale_average":
    loop.update_ema_model = lambda *given, **options: None


class Segmenter(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.head = layers.ConvBNReLU(3, 8, 3, bias_attr=False), layers.AuxLayer(8, 8, 2, bias_attr=False)

    def forward(self, images):
        return [self.head(self.stem(images))]


steps = [transforms.RandomHorizontalFlip(), transforms.RandomPaddingCrop((16, 16)), transforms.Normalize()]
model, schedule = Segmenter(), paddle.optimizer.lr.PolynomialDecay(0.05, decay_steps=10, power=0.9)
loop.train(
    model,
    datasets.Dataset("train", ".", steps, num_classes=2, train_path="train.txt"),
    None,  # its evaluation joins scalars, which Paddle 3 refuses
    paddle.optimizer.Momentum(schedule, parameters=model.parameters(), weight_decay=4e-5),
    save_dir="checkpoints",
    iters=9,  # it logs every 10, in a way that needs Paddle 2.4 or older
    save_interval=1,
    resume_model=args.resume,
    use_ema=not args.no_average,
    losses={"types": [nn.CrossEntropyLoss(axis=1)], "coef": [1]},  # PaddleSeg's own mixes types that Paddle 3 refuses
)
