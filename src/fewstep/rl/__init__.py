"""Meta-reinforcement learning: MAML's inner loop under a policy-gradient loss, with TRPO as the outer optimiser."""

from fewstep.deploy.policy import Policy
from fewstep.rl.adaptation import adapt
from fewstep.rl.evaluation import evaluate
from fewstep.rl.tasks import Tasks
from fewstep.rl.trainer import Trainer

__all__ = ["Policy", "Tasks", "Trainer", "adapt", "evaluate"]
