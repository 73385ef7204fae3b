from torchsmith.cli.start import main

main()
