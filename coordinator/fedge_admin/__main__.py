from fedge_admin.cli import main

main()
