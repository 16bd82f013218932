"""What a simulation's workers run in place of a device's runners. They load it by name, so it imports no command."""

from fedge.settings.runners import NETWORK_RUNNER, TREE_RUNNER

# For each of a device's runners, the one that serves many agents from one dataset.
VIRTUAL_RUNNERS = {
    NETWORK_RUNNER.location: "fedge_admin.virtual.networks:VirtualRunner",
    TREE_RUNNER.location: "fedge_admin.virtual.trees:VirtualTreeRunner",
}
