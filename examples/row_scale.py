"""A preconditioner of one's own: a learned, positive learning rate for each output unit."""

import torch.nn.functional as F

import fewstep


class RowScale(fewstep.Preconditioner):
    """P(g) = exp(s) ⊙ g, with one s per row. s starts at 0, so P starts as the identity."""

    def acts_on(self, weight, in_output_layer):
        return weight.ndim >= 2

    def initial(self, weight):
        return {"s": weight.new_zeros(len(weight), *[1] * (weight.ndim - 1))}

    def precondition(self, gradient, learned, step):
        return learned["s"].exp() * gradient


if __name__ == "__main__":
    learner = fewstep.MAML(fewstep.models.MLP(1, 1), F.mse_loss, steps=2, preconditioner=RowScale())
    fewstep.Trainer(learner, fewstep.data.SinusoidTasks("train"), lr=3e-3, clip=1.0).fit(2000)
    print(fewstep.evaluate(learner, fewstep.data.SinusoidTasks("test")))
