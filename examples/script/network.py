from paddle import nn


def network(width):
    return nn.Sequential(
        ("hidden", nn.Linear(16, width)),
        ("relu", nn.ReLU()),
        ("dropout", nn.Dropout(0.1)),
        ("head", nn.Linear(width, 4)),
    )
