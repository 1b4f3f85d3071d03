"""Meta-Dataset (Triantafillou et al. 2020): its files, and its episodes over any sources of images."""
