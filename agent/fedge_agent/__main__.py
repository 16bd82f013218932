from fedge_agent.cli import main

main()
