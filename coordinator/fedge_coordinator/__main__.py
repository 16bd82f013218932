from fedge_coordinator.cli import main

main()
