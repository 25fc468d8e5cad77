from attnlib.cli import main

main()
