"""The files of mini-ImageNet, tiered-ImageNet, CUB and Cars, and Torchmeta's copies."""
