"""Readers for the published files of Omniglot, CIFAR-100, mini- and tiered-ImageNet, CUB and Cars."""
