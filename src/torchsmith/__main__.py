from torchsmith.cli.main import main

main()
