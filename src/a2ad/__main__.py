from a2ad.cli.main import main

main()
