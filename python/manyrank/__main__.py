from manyrank.cli import main

main()
