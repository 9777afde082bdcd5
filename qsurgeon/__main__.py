from qsurgeon.cli import main

main()
