"""One eager process, with no process group."""

from suite.capture import layers
from suite.problems.optimizer import advance
from suite.programs.eager import Eager


class Single(Eager):
    def train(self) -> None:
        model, optimizer = self.build()
        scaler = self.scaler()

        for batches in self.loader(layers.parameters(model), model, optimizer, scaler):
            for batch in batches:
                scaler.scale(self.loss(model, optimizer, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            advance(optimizer)
