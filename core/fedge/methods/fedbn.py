"""FedBN (Li et al., 2021): FedAvg in which every BatchNorm layer stays on its device."""

from fedge.methods.fedavg import FedAvg


class FedBN(FedAvg):
    private = ("type:*BatchNorm*",)
