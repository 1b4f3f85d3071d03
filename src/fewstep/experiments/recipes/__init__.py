"""Named configurations."""

from fewstep.experiments.recipes.papers import PAPER_RECIPES
from fewstep.experiments.recipes.policies import POLICY_RECIPES
from fewstep.experiments.recipes.standard import STANDARD_RECIPES

RECIPES = STANDARD_RECIPES | POLICY_RECIPES | PAPER_RECIPES
