"""An environment of one's own: a cart-pole whose motor has an unknown strength, and may be wired backwards.

fewstep train --env examples/crossed_cart_pole.py:CrossedCartPole --out runs/cart
"""

import gymnasium


class CrossedCartPole(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=100))

    def sample_task(self, generator):
        return generator.choice([-1, 1]) * generator.uniform(5, 15)

    def set_task(self, task):
        self.unwrapped.force_mag = task
