from toolwave.cli import main

main()
