"""A head that conditions a learned Gaussian process on the support set."""
